//! The cap on free memory, for a process with no purging thread to return it later.

use super::{MIB, PURGING, period};
use crate::host::HEAP;
use crate::sys;
use crate::sys::sync::AtomicUsize;
use crate::sys::sync::Ordering::Relaxed;
use core::time::Duration;

/// Free memory that may stay, besides as much as is in use.
const BASE: usize = 60 * MIB;
const LARGEST_BONUS: usize = 1024 * MIB;

/// Added to the cap when the program soon wanted back what the cap had purged.
static BONUS: AtomicUsize = AtomicUsize::new(0);

/// What the cap has purged since the heap last grew back, when, and the bytes held after it.
pub(super) struct Regrowth {
    purged: usize,
    purged_at: Duration,
    held_after: usize,
}

impl Regrowth {
    pub(super) const NONE: Self = Self { purged: 0, purged_at: Duration::ZERO, held_after: 0 };
}

fn cap(held: usize, cached: usize) -> usize {
    BASE + held.saturating_sub(cached) + BONUS.load(Relaxed)
}

pub(super) fn note_decay(given: usize) {
    BONUS.store(BONUS.load(Relaxed).saturating_sub(given), Relaxed);
}

pub(super) fn enforce(held: usize, cached: usize) {
    let Some(mut last) = (cached > cap(held, cached)).then(|| PURGING.try_lock()).flatten() else {
        return;
    };
    let (held, cached, now) = (HEAP.limited().held(), HEAP.shards().cached_bytes(), sys::now());
    let regrown = held.saturating_sub(last.held_after).min(last.purged);
    let is_recent = now.saturating_sub(last.purged_at) <= 4 * period();
    if is_recent && regrown != 0 {
        BONUS.store((BONUS.load(Relaxed) + regrown).min(LARGEST_BONUS), Relaxed);
    }
    last.purged = if is_recent { last.purged - regrown } else { 0 };
    // Going well under the cap makes the purges few and large.
    let excess = (cached + BASE / 8).saturating_sub(cap(held, cached));
    last.purged += HEAP.shards().give_back(excess);
    (last.purged_at, last.held_after) = (now, HEAP.limited().held());
}
