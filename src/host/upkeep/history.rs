//! The host heap's use over time. A point is taken when the heap grows, shrinks or is asked.

use crate::accounts::Timeline;
use crate::host::HEAP;
use crate::sys::sync::AtomicUsize;
use crate::sys::sync::Ordering::Relaxed;

const LEAST_MOVE: usize = 256 << 10;

pub(crate) static TIMELINE: Timeline = Timeline::new();
// ORDERING: Relaxed throughout. It only decides when to take a point.
static LAST_LEVEL: AtomicUsize = AtomicUsize::new(0);

/// One number that moves with the bytes held, and with those of them that are not free pages.
#[inline]
fn level(held: usize, cached: usize) -> usize {
    held.saturating_add(held.saturating_sub(cached))
}

#[inline]
pub(crate) fn note_if_moved(held: usize, cached: usize) {
    if level(held, cached).abs_diff(LAST_LEVEL.load(Relaxed)) > LEAST_MOVE + held / 32 {
        note();
    }
}

#[cold]
pub(crate) fn note() {
    let held = HEAP.limited().held();
    LAST_LEVEL.store(level(held, HEAP.buffered().cached_bytes()), Relaxed);
    TIMELINE.note(HEAP.estimate().min(held), held, HEAP.limited().limit());
}
