//! The host heap's use over time. A point is taken when the heap grows, shrinks or is asked.

use super::HEAP;
use crate::observe::Timeline;
use crate::sys::sync::AtomicUsize;
use crate::sys::sync::Ordering::Relaxed;

const LEAST_MOVE: usize = 256 << 10;

pub(crate) static TIMELINE: Timeline = Timeline::new();
// ORDERING: Relaxed throughout. It only decides when to take a point.
static HELD_AT_LAST_POINT: AtomicUsize = AtomicUsize::new(0);

#[inline]
pub(super) fn note_if_moved(held: usize) {
    if held.abs_diff(HELD_AT_LAST_POINT.load(Relaxed)) > LEAST_MOVE + held / 64 {
        note();
    }
}

#[cold]
pub(super) fn note() {
    let held = HEAP.limited().held();
    HELD_AT_LAST_POINT.store(held, Relaxed);
    TIMELINE.note(HEAP.estimate().min(held), held, HEAP.limited().limit());
}
