//! The host heap's use over time. A point is taken when the heap grows, shrinks or is asked.

use crate::accounts::Timeline;
use crate::host::HEAP;
use crate::sys;
use crate::sys::sync::Ordering::Relaxed;
use crate::sys::sync::{AtomicU64, AtomicUsize};

const LEAST_MOVE: usize = 256 << 10;
/// Reading resident memory takes tens of microseconds.
const MILLIS_BETWEEN_READINGS: u64 = 25;

pub(crate) static TIMELINE: Timeline = Timeline::new();
// ORDERING: Relaxed throughout. They only decide when to take a point, and a reading.
static LAST_LEVEL: AtomicUsize = AtomicUsize::new(0);
static NEXT_READING: AtomicU64 = AtomicU64::new(0);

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
    let now = sys::now().as_millis() as u64;
    let postponed = |next: u64| (now >= next).then_some(now + MILLIS_BETWEEN_READINGS);
    let is_due = NEXT_READING.fetch_update(Relaxed, Relaxed, postponed).is_ok();
    let resident = is_due.then(sys::resident_bytes).flatten();
    TIMELINE.note_with_resident(HEAP.estimate().min(held), held, HEAP.limited().limit(), resident);
}
