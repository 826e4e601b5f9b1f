//! Giving idle memory back to the driver.

use super::backend::Backing;
use super::cache::Patience;
use super::lane::Lane;
use super::store::Store;

impl Store {
    /// Returns dropped blocks to their caches, after waiting for other streams' work if told to.
    pub(super) fn gather(&self, wait: bool) {
        self.lanes().iter().filter(|lane| lane.has_shelf()).for_each(|lane| lane.clear_shelf());
        self.pending.collect(wait);
    }

    /// Whether every stream that the heap knows has run its work.
    pub(super) fn seems_idle(&self) -> bool {
        let lanes = self.card.unwrap_or(self).lanes();
        lanes.iter().all(|lane| lane.is_private() || lane.has_run_its_work(Patience::None))
    }

    /// The caller has locked `releasing`.
    fn give_back(&self, patience: Patience) -> usize {
        let retired = self.retire_lanes(patience, None);
        retired + self.lanes().iter().map(|lane| lane.give_back(patience)).sum::<usize>()
    }

    /// Does nothing if another thread is at it, since that one may be waiting for the GPU.
    pub(super) fn try_give_back(&self, patience: Patience) {
        if let Some(_alone) = self.releasing.try_lock() {
            self.give_back(patience);
        }
    }

    /// Gives back all that it can: first what needs no wait, and then the rest. Wakes nobody.
    pub(crate) fn trim(&self) -> usize {
        if self.gpu.health().is_err() {
            return 0;
        }
        let _alone = self.releasing.lock();
        self.gather(false);
        let at_once = self.give_back(Patience::None);
        self.pending.collect(true);
        let after_waiting = self.give_back(Patience::Full);
        self.note_use();
        at_once + after_waiting
    }

    /// Does what would stall a request. The host has just waited for the stream of `lane`.
    pub(crate) fn tidy(&self, lane: &Lane) {
        let held = self.limited().held();
        lane.tidy();
        if self.backing == Backing::PassThrough {
            self.pending.collect(false);
            self.try_give_back(Patience::IfIdle);
        }
        if self.limited().held() != held {
            self.note_use();
            self.retry.wake_waiters();
        }
    }
}
