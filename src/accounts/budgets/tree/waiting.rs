//! Charges that must stay within every limit, and waiting until they can.
//!
//! # Invariants
//!
//! No wake-up is lost. A waiter says how far the use has to fall, and then reads the balance with an
//! exchange. So it sees a credit, or the credit sees it.
//!
//! A wait makes the full budget over only if others there could make room. Otherwise they would
//! all fail, one after another, to no avail. It then makes the waiter's own budget over.
//!
//! # Progress
//!
//! A waiter has no deadline and no place in a line: whoever fits first goes on.

use super::record::{Record, amount, bytes_in};
use super::{PAGE, ROOT, Tree};
use crate::records::Id;
use crate::sys::sync::Ordering::{Acquire, Relaxed, Release};
use core::time::Duration;

/// A credit that stays in a till wakes nobody, so a waiter looks this often.
const LOOK_PERIOD: Duration = Duration::from_millis(100);
/// More than the address space, and little enough that many claims cannot overflow a balance.
const LARGEST_CLAIM: i64 = 1 << 48;

impl Record {
    /// The highest use at which a block still fits. A small one may turn out to count for a page.
    fn highest_use_for(&self, bytes: usize) -> i64 {
        let limit = self.limit();
        limit - amount(bytes).max(limit.min(amount(PAGE)))
    }

    #[inline]
    pub(super) fn wake_waiters_at(&self, used: i64) {
        // ORDERING: Relaxed. See the invariant.
        let wake_below = self.wake_below.load(Relaxed);
        if wake_below != 0 && used < amount(wake_below) {
            self.wake_waiters();
        }
    }

    #[cold]
    pub(super) fn wake_waiters(&self) {
        // ORDERING: Relaxed, and then Release, which pairs with the Acquire in `wait_at`. A waiter
        // that will sleep on the new value sees a new limit, and sets `wake_below` after this.
        // Model: `budgets::waiter_against_limit`.
        self.wake_below.swap(0, Relaxed);
        self.news.fetch_add(1, Release);
        self.news.wake_all();
    }
}

impl Tree {
    fn has_room(&self, id: Id, record: &Record, settled: i64, bytes: usize) -> bool {
        let highest = record.highest_use_for(bytes);
        highest >= 0 && (settled <= highest || settled + self.unsettled(id) <= highest)
    }

    /// Makes sure of room for a block, or names the budget that has none. Returns what it has
    /// charged: all of a large block, and nothing for a small one, which seldom counts.
    pub(crate) fn try_claim(&self, id: Id, bytes: usize) -> Result<i64, Id> {
        let is_full =
            |&(id, record): &(Id, &Record)| !self.has_room(id, record, record.settled(), bytes);
        if let Some((full, _)) = self.path(id).find(is_full) {
            return Err(full);
        }
        if bytes < PAGE || id == ROOT {
            return Ok(0);
        }
        let claimed = amount(bytes).min(LARGEST_CLAIM);
        for (level, record) in self.path(id) {
            let add = |balance| {
                self.has_room(level, record, bytes_in(balance), bytes)
                    .then(|| balance + claimed as u64)
            };
            // ORDERING: Relaxed. The caller's handle keeps the record, and a charge wakes no waiter.
            match record.balance.fetch_update(Relaxed, Relaxed, add) {
                // It fitted only with the credits in tills.
                Ok(before) if bytes_in(before) + claimed > record.limit() => self.alert(),
                Ok(_) => {}
                Err(_) => {
                    for (id, record) in self.path(id).take_while(|&(below, _)| below != level) {
                        record.wake_waiters_at(self.add_to_balance(id, record, -claimed));
                    }
                    return Err(level);
                }
            }
        }
        Ok(claimed)
    }

    /// As [`try_claim`](Self::try_claim), but waits for room.
    pub(crate) fn claim(&self, id: Id, bytes: usize) -> i64 {
        loop {
            match self.try_claim(id, bytes) {
                Ok(claimed) => return claimed,
                Err(full) => self.wait_for_room(id, full, bytes),
            }
        }
    }

    /// A claim counts towards the peak only once the heap has served it.
    pub(crate) fn note_peaks(&self, id: Id) {
        self.path(id).for_each(|(_, record)| record.note_peak(record.settled()));
    }

    /// Runs `wait` for a thread in `id` that is blocked at the limit of `full`.
    pub(crate) fn blocked_at(&self, id: Id, full: Id, can_others_help: bool, wait: impl FnOnce()) {
        let over = if can_others_help { Some(full) } else { Some(id).filter(|&id| id != ROOT) };
        let Some(over) = over else { return wait() };
        let counts = [&self.get(id).blocked, &self.get(over).waiters];
        // ORDERING: Relaxed, twice. The alert publishes the rise, and a late fall is harmless.
        counts.iter().for_each(|count| _ = count.fetch_add(1, Relaxed));
        self.alert();
        wait();
        counts.iter().for_each(|count| _ = count.fetch_sub(1, Relaxed));
    }

    fn wait_for_room(&self, id: Id, full: Id, bytes: usize) {
        let can_others_help =
            || id != full && self.get(id).settled().max(0) <= self.get(full).highest_use_for(bytes);
        let could_help = can_others_help();
        let wait = || self.wait_at(full, bytes, || can_others_help() != could_help);
        self.blocked_at(id, full, could_help, wait);
    }

    fn wait_at(&self, id: Id, bytes: usize, is_outdated: impl Fn() -> bool) {
        let record = self.get(id);
        loop {
            // ORDERING: Acquire pairs with the Release in `wake_waiters`.
            let seen = record.news.load(Acquire);
            // ORDERING: Relaxed. `announce` publishes it.
            record
                .wake_below
                .fetch_max((record.highest_use_for(bytes) + 1).max(0) as usize, Relaxed);
            if self.has_room(id, record, record.announce(), bytes) || is_outdated() {
                return;
            }
            record.news.wait(seen, Some(LOOK_PERIOD));
        }
    }
}
