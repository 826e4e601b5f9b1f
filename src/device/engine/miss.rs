//! A request that its lane's caches cannot serve: growing, and what is tried when that fails.

use super::allocation::Allocation;
use super::backend::{Backing, backend_error};
use super::cache::{Patience, Span};
use super::driver::{Access, Memory};
use super::lane::{Lane, Tier};
use super::ledger::Holder;
use super::store::Store;
use super::supply::Failures;
use crate::layer::Refusal;
use crate::source::AllocError;
use std::sync::Arc;

impl Store {
    #[cold]
    pub(super) fn allocate_after_miss(
        &self,
        lane: &Arc<Lane>,
        size: usize,
        holder: &Holder,
    ) -> Result<Allocation, Refusal> {
        lane.clear_shelf();
        self.pending.collect(false);
        self.try_retire_lanes(Patience::None, Some(lane.of_stream()));
        if self.backing == Backing::PassThrough {
            self.try_give_back(Patience::None);
        }
        let failures = Failures::default();
        let attempt = || {
            let too_large = AllocError::TooLarge { requested: size, most: self.most() };
            let granted = self.granted_size(size).filter(|_| size <= self.most());
            let (granted, is_repeat) = (granted.ok_or(too_large)?, failures.is_short());
            if is_repeat {
                self.gather(true);
            }
            match self.grow(lane, granted, &failures) {
                Ok(block) => Ok(self.grant(lane, Tier::of(size), block, size, holder)),
                Err(error) => {
                    self.gpu.health().map_err(backend_error)?;
                    // Borrowing ties streams together, so it comes after a `trim`.
                    let may_borrow = is_repeat && error.is_temporary();
                    let borrow = || self.borrow(lane, granted, size, holder);
                    may_borrow.then(borrow).flatten().ok_or(error)
                }
            }
        };
        let result = self.retry.persist(size, attempt, || _ = self.trim());
        self.note_use();
        result
    }

    /// If there is no room, gives back first what needs no wait, and then the lane's own.
    fn grow(&self, lane: &Lane, size: usize, failures: &Failures) -> Result<Span, AllocError> {
        let allocate = || lane.allocate(size, failures).inspect_err(|_| failures.note_refusal());
        let is_short = |result: &Result<Span, AllocError>| {
            result.as_ref().is_err_and(|error| error.is_temporary())
        };
        let mut result = allocate();
        if is_short(&result) {
            self.gather(false);
            self.try_give_back(Patience::None);
            result = allocate();
        }
        if self.memory == Memory::Card && matches!(result, Err(AllocError::Exhausted { .. })) {
            self.gpu.driver.trim_own_pool();
            result = allocate();
        }
        if is_short(&result) {
            let alone = self.releasing.lock();
            lane.of_stream().give_back(Patience::Full);
            drop(alone);
            result = allocate();
        }
        result
    }

    /// Finds room between other lanes' or tiers' live blocks. The block goes back where it was.
    fn borrow(
        &self,
        borrower: &Arc<Lane>,
        granted: usize,
        size: usize,
        holder: &Holder,
    ) -> Option<Allocation> {
        let mut lenders = self.lanes();
        // A capture cannot wait for another stream, and a graph's free blocks are not free.
        let may_ask_others = !borrower.is_private() && borrower.queue.is_some();
        lenders.retain(|it| may_ask_others && !it.is_private() && !Arc::ptr_eq(it, borrower));
        lenders.insert(0, Arc::clone(borrower));
        lenders.iter().find_map(|lane| {
            // Failing later would free the block, which wakes this very waiter.
            let cannot_be_fenced = || lane.queue.as_ref().is_some_and(|it| it.fence().is_err());
            if !Arc::ptr_eq(lane, borrower) && cannot_be_fenced() {
                return None;
            }
            let take = |tier| Some((tier, lane.take(tier, granted, false)?));
            let (tier, block) = Tier::BOTH.into_iter().find_map(take)?;
            let allocation = self.grant(lane, tier, block, size, holder);
            let ordered = borrower.queue.as_ref().map(|it| allocation.use_on(it, Access::Write));
            ordered.is_none_or(|result| result.is_ok()).then_some(allocation)
        })
    }
}
