//! When free memory goes back to the OS.
//!
//! - **With time.** What has lain unused for a whole period goes. The purging thread sees to it,
//!   or, without one, whichever call comes next.
//! - **With growth.** What the heap could not use as it grew goes before the peak rises much
//!   further: holes too small for a slab, and, when a block grows apart, whole stretches. Other
//!   holes stay, since a program with mixed sizes soon fills them.
//! - **Above a cap,** at once, where there is no purging thread to do it later.
//!
//! Every atomic here is Relaxed. They are thresholds, and a stale one only shifts a purge.

pub(super) mod history;
pub(super) mod purger;

use super::geometry::{ORDERS, POOL_BYTES, UNIT, slab_align};
use super::heap::{Owned, Victims};
use super::{HEAP, thread};
use crate::sys::Locked;
use crate::sys::sync::Ordering::Relaxed;
use crate::sys::sync::{AtomicBool, AtomicUsize};
use crate::{settings, sys};
use core::cell::Cell;
use core::time::Duration;

const MIB: usize = 1 << 20;
/// Free memory that may always stay. With less there is nothing to return.
const SMALL_CHANGE: usize = MIB;
/// A threaded heap gets its purging thread when it holds this much.
const PURGER_FROM: usize = 8 * MIB;
/// Free memory that may stay when nothing would return it later.
const BASE_CAP: usize = 60 * MIB;
const LARGEST_BONUS: usize = 1024 * MIB;
const LARGEST_POOL: usize = 64 * MIB;
const LEAST_GROWTH_STEP: usize = 2 * MIB;
/// A longer hole has room for any slab, wherever it starts.
const LONGEST_HOLE: usize = (UNIT << (ORDERS - 1)) + slab_align(ORDERS - 1);
const SHORTEST_PERIOD: Duration = Duration::from_millis(10);
/// Reading the clock costs about as much as a refill.
const CALLS_PER_CLOCK_READ: u8 = 32;

struct History {
    last_decay: Duration,
    /// What the cap has purged since the heap last grew back, when, and the bytes held after it.
    capped: usize,
    capped_at: Duration,
    held_after_cap: usize,
}

static HISTORY: Locked<History> = Locked::new(History {
    last_decay: Duration::ZERO,
    capped: 0,
    capped_at: Duration::ZERO,
    held_after_cap: 0,
});
/// The bytes held at which growth next purges.
static GROWTH_MARK: AtomicUsize = AtomicUsize::new(8 * MIB);
/// Since then, a block has grown where free ranges are of no use to it.
static GREW_APART: AtomicBool = AtomicBool::new(false);
/// Added to the cap when the program soon wanted back what the cap had purged.
static BONUS: AtomicUsize = AtomicUsize::new(0);
/// Threads that have used the heap in this process.
static THREADS: AtomicUsize = AtomicUsize::new(0);

std::thread_local! {
    static CALLS: Cell<u8> = const { Cell::new(0) };
}

pub(super) fn note_thread() {
    THREADS.fetch_add(1, Relaxed);
}

pub(super) fn note_block_apart() {
    GREW_APART.store(true, Relaxed);
}

pub(super) fn period() -> Duration {
    settings::get().purge_delay.max(SHORTEST_PERIOD)
}

/// Applies the rules above. Called after each slow path, with no lock or claim held.
#[inline]
pub(super) fn after_slow_call() {
    let (held, cached) = (HEAP.limited().held(), HEAP.buffered().cached_bytes());
    history::note_if_moved(held, cached);
    if held > GROWTH_MARK.load(Relaxed) {
        decay_with_growth();
    }
    if HEAP.limited().limit().is_some_and(|limit| held > limit) {
        get_under_limit();
    }
    if !purger::rouse() && (cached > 2 * SMALL_CHANGE || held > PURGER_FROM) {
        without_purger(held, cached);
    }
}

/// After the limit was lowered or overdrawn, free memory must not be kept for reuse.
#[cold]
fn get_under_limit() {
    thread::existing().inspect(|&own| HEAP.release_own_pages(own));
    if HEAP.pool().cached_bytes() != 0 {
        HEAP.pool().flush();
    }
    if HEAP.buffered().cached_bytes() != 0 {
        let (held, limit) = (HEAP.limited().held(), HEAP.limited().limit());
        HEAP.buffered().give_back(held.saturating_sub(limit.unwrap_or(usize::MAX)));
    }
}

fn without_purger(held: usize, cached: usize) {
    if THREADS.load(Relaxed) > 1 && settings::get().purge_thread {
        purger::start();
    }
    if cached > cap(held, cached) {
        enforce_cap();
    }
    CALLS.set(CALLS.get().wrapping_add(1));
    if CALLS.get().is_multiple_of(CALLS_PER_CLOCK_READ) {
        let is_due = |history: &History| sys::now().saturating_sub(history.last_decay) >= period();
        if HISTORY.try_lock().is_some_and(|history| is_due(&history)) {
            decay_with_time(thread::existing());
        }
    }
}

fn cap(held: usize, cached: usize) -> usize {
    BASE_CAP + held.saturating_sub(cached) + BONUS.load(Relaxed)
}

#[cold]
fn enforce_cap() {
    let Some(mut history) = HISTORY.try_lock() else { return };
    let (held, cached, now) = (HEAP.limited().held(), HEAP.buffered().cached_bytes(), sys::now());
    let regrown = held.saturating_sub(history.held_after_cap).min(history.capped);
    let is_recent = now.saturating_sub(history.capped_at) <= 4 * period();
    if is_recent && regrown != 0 {
        BONUS.store((BONUS.load(Relaxed) + regrown).min(LARGEST_BONUS), Relaxed);
    }
    history.capped = if is_recent { history.capped - regrown } else { 0 };
    // Going well under the cap makes the purges few and large.
    let excess = (cached + BASE_CAP / 8).saturating_sub(cap(held, cached));
    history.capped += HEAP.buffered().give_back(excess);
    (history.capped_at, history.held_after_cap) = (now, HEAP.limited().held());
}

/// Free memory that is left alone: purging the last small holes would break up huge pages.
fn allowance() -> usize {
    SMALL_CHANGE + HEAP.limited().held().saturating_sub(HEAP.buffered().cached_bytes()) / 32
}

pub(super) fn has_surplus() -> bool {
    HEAP.buffered().cached_bytes() + HEAP.pool().cached_bytes() > allowance()
}

fn growth_step() -> usize {
    (HEAP.limited().held() / 32).max(LEAST_GROWTH_STEP)
}

/// The pool keeps threads off the buffer's lock, so it grows with a heap that has several.
fn resize_pool() {
    let share = if THREADS.load(Relaxed) > 1 { HEAP.limited().held() / 12 } else { 0 };
    HEAP.pool().set_cap(share.clamp(POOL_BYTES, LARGEST_POOL));
}

/// One round. Returns whether any memory went back.
pub(super) fn decay_with_time(own: Option<Owned<'_>>) -> bool {
    let mut purges = HISTORY.lock();
    purges.last_decay = sys::now();
    HEAP.reclaim(own, Victims::Idle);
    resize_pool();
    let given = HEAP.buffered().decay(allowance());
    history::note();
    if given != 0 {
        BONUS.store(BONUS.load(Relaxed).saturating_sub(given), Relaxed);
        GROWTH_MARK.fetch_min(HEAP.limited().held() + growth_step(), Relaxed);
        HEAP.retry().wake_waiters();
    }
    given != 0
}

#[cold]
fn decay_with_growth() {
    let Some(_history) = HISTORY.try_lock() else { return };
    HEAP.pool().flush();
    resize_pool();
    HEAP.buffered().purge_aged_holes(LONGEST_HOLE, allowance() / 2);
    if GREW_APART.swap(false, Relaxed) {
        HEAP.buffered().purge_aged_stretches(allowance());
    }
    HEAP.buffered().age();
    // The mark always rises a little, so a steady program cannot purge and regrow for ever.
    let least = GROWTH_MARK.load(Relaxed) + growth_step() / 4;
    GROWTH_MARK.store(least.max(HEAP.limited().held() + growth_step()), Relaxed);
}

pub(super) fn lock_for_fork() {
    HISTORY.lock_for_fork();
}

pub(super) fn unlock_after_fork(in_child: bool) {
    if in_child {
        THREADS.store(1, Relaxed);
        purger::forget();
    }
    HISTORY.unlock_after_fork();
}
