//! How close the heap is to its limit. Nothing here waits for a lock.
//!
//! Every atomic here is Relaxed: they are figures that may be stale.

use super::{container, thread};
use crate::host::HEAP;
use crate::layer::Fill;
use crate::sys;
use crate::sys::sync::Ordering::Relaxed;
use crate::sys::sync::{AtomicU64, AtomicUsize};

const MILLIS_BETWEEN_SUMS: u64 = 100;

static KEPT_BY_THREADS: AtomicUsize = AtomicUsize::new(0);
/// In milliseconds.
static NEXT_SUM: AtomicU64 = AtomicU64::new(0);

fn soft_threshold(cap: usize) -> usize {
    HEAP.retry().soft_threshold(cap).min(container::soft_cap())
}

pub(super) fn is_calm() -> bool {
    let cap = HEAP.limited().cap();
    cap == usize::MAX || HEAP.limited().held() <= soft_threshold(cap)
}

pub(super) fn in_use() -> usize {
    HEAP.estimate().min(HEAP.limited().held())
}

pub(super) fn fill(uncounted: usize) -> Fill {
    let (limit, held) = (HEAP.limited().cap(), HEAP.limited().held());
    let in_use = HEAP.estimate().saturating_add(uncounted).min(held);
    let mut fill = Fill { in_use, taken: held, soft: soft_threshold(limit), limit };
    // Each figure costs more than the one before, and is needed only near the limit.
    if fill.taken > fill.brim() {
        fill.taken = held.saturating_sub(HEAP.shards().cached_bytes());
    }
    if fill.taken > fill.brim() {
        fill.taken = fill.taken.saturating_sub(kept_by_threads());
    }
    fill
}

/// A server that sheds load makes no request that would reclaim this, so it must not count as use.
fn kept_by_threads() -> usize {
    let now = sys::now().as_millis() as u64;
    if now >= NEXT_SUM.load(Relaxed) {
        KEPT_BY_THREADS.store(HEAP.kept_by_threads(), Relaxed);
        NEXT_SUM.store(now + MILLIS_BETWEEN_SUMS, Relaxed);
    }
    KEPT_BY_THREADS.load(Relaxed)
}

/// For when the limit has moved, and a sum from long before may be asked for.
pub(super) fn forget_sums() {
    NEXT_SUM.store(0, Relaxed);
}

/// What the listeners' thread reminds them of. It must not outlive the program's own threads.
pub(super) fn lasting_excess() -> usize {
    container::follow();
    if thread::is_last() { 0 } else { HEAP.retry().bytes_to_shed() }
}

/// The soft threshold, and the use that pressure compares with it. `None` without a limit.
pub(crate) fn room() -> Option<(usize, usize)> {
    let cap = HEAP.limited().cap();
    (cap != usize::MAX).then(|| (soft_threshold(cap), in_use()))
}

/// The most that can be in use without the heap being [past its brim](past_brim).
pub(crate) fn brim() -> usize {
    let limit = HEAP.limited().cap();
    Fill { in_use: 0, taken: 0, soft: soft_threshold(limit), limit }.brim()
}

/// By how much the heap would be past its [brim](Fill::brim) with `growth` more in use. It never is
/// under the soft threshold, so that old fragmentation alone stops no work.
#[inline]
pub(crate) fn past_brim(growth: usize) -> usize {
    let limit = HEAP.limited().cap();
    if limit == usize::MAX {
        return 0;
    }
    let (in_use, soft) = (in_use().saturating_add(growth), soft_threshold(limit));
    if in_use <= soft {
        return 0;
    }
    let free = HEAP.shards().cached_bytes() + kept_by_threads();
    let taken = HEAP.limited().held().saturating_sub(free).saturating_add(growth).max(in_use);
    taken.saturating_sub(Fill { in_use, taken, soft, limit }.brim()).min(in_use - soft)
}

/// How much has to be freed for the requests that wait, or to get back under the brim.
#[inline]
pub(crate) fn shortfall() -> usize {
    HEAP.retry().shortfall().max(past_brim(0))
}
