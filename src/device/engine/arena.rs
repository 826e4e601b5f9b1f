//! One kind of a device's memory: serving a request, and what happens when it misses.

use super::allocation::{Allocation, Grant, Granted};
use super::backend::{Backend, Backing, Device, backend_error};
use super::driver::{Access, Code, Memory};
use super::gpu::Gpu;
use super::lane::{Lane, Tier};
use super::ledger::{Entry, Holder, Ledger};
use super::pending::Pending;
use super::queue::Queue;
use super::shelf::{SETS, Shelf, Taken};
use super::uses::Use;
use crate::accounts::Timeline;
use crate::layer::{Limited, Locked, Refusal, Retry, Tracker};
use crate::source::{AllocError, Block, Request, Source, Usage};
use crate::stats::Stats;
use std::cell::Cell;
use std::panic::Location;
use std::sync::Arc;
use std::time::Duration;

/// A point of the timeline reads the clock, which costs as much as a warm request.
const ALLOCATIONS_PER_POINT: u64 = 64;

/// The memory that the lanes share, and how much of it callers have.
pub(crate) struct Stock {
    limited: Limited<Backend>,
    ledger: Ledger,
}

// SAFETY: blocks come from the inner source and go back to it unchanged.
unsafe impl Source for Stock {
    type Space = Device;

    fn quantum(&self) -> usize {
        self.limited.quantum()
    }

    fn granted_size(&self, size: usize) -> Option<usize> {
        self.limited.granted_size(size)
    }

    fn allocate(&self, request: Request) -> Result<Block<Device>, AllocError> {
        self.limited.allocate(request)
    }

    unsafe fn release(&self, block: Block<Device>) {
        // SAFETY: every live block of this source is one of the inner source.
        unsafe { self.limited.release(block) };
    }

    fn usage(&self) -> Usage {
        let usage = self.limited.usage();
        Usage { cached: usage.held.saturating_sub(self.ledger.in_use()), ..usage }
    }
}

pub(crate) struct Arena {
    pub(crate) gpu: &'static Gpu,
    pub(crate) backing: Backing,
    pub(crate) memory: Memory,
    /// The most that the driver could ever grant.
    pub(crate) capacity: usize,
    pub(crate) retry: Retry<Stock>,
    /// A lane leaves only in `retire_lanes`, so no buffer's drop is ever the lane's too.
    pub(super) lanes: Locked<Vec<Arc<Lane>>>,
    pending: Pending,
    /// Held while blocks are off the shelf, so that a request does not fail for want of them.
    clearing: Locked<()>,
    pub(crate) tracker: Tracker,
    pub(crate) timeline: Timeline,
}

fn refused(code: Code) -> Refusal {
    Refusal { error: backend_error(code), waited: Duration::ZERO }
}

impl Arena {
    pub(crate) fn new(gpu: &'static Gpu, memory: Memory, backing: Backing, wait: Duration) -> Self {
        let limited = Limited::new(Backend::new(gpu, memory, backing), None);
        Self {
            gpu,
            backing,
            memory,
            capacity: match memory {
                Memory::Card => gpu.driver.capacity(),
                Memory::Pinned => isize::MAX as usize,
            },
            retry: Retry::new(Stock { limited, ledger: Ledger::new() }, wait),
            lanes: Locked::new(Vec::new()),
            pending: Pending::new(),
            clearing: Locked::new(()),
            tracker: Tracker::new(|_| ()),
            timeline: Timeline::new(),
        }
    }

    #[inline]
    pub(crate) fn limited(&self) -> &Limited<Backend> {
        &self.retry.inner().limited
    }

    #[inline]
    pub(crate) fn ledger(&self) -> &Ledger {
        &self.retry.inner().ledger
    }

    pub(crate) fn pending_bytes(&self) -> usize {
        self.pending.bytes()
    }

    #[inline]
    fn most(&self) -> usize {
        self.limited().limit().map_or(self.capacity, |limit| limit.min(self.capacity))
    }

    /// Whether the heap has come close to the end of the card or the limit.
    #[inline]
    pub(super) fn is_tight(&self) -> bool {
        self.limited().peak() > self.most() / 4 * 3
    }

    /// Grants `size` bytes for use on the stream of `lane`, which is the calling thread's.
    #[inline]
    pub(crate) fn allocate(
        &self,
        lane: &Arc<Lane>,
        size: usize,
        site: &'static Location<'static>,
    ) -> Result<Allocation, Refusal> {
        self.gpu.health().map_err(refused)?;
        if size == 0 {
            return Ok(Allocation::empty());
        }
        match &lane.queue {
            Some(queue) if queue.in_scope() => self.allocate_in_scope(queue, size, site),
            Some(queue) if queue.is_capturing().map_err(refused)? => Err(refused(Code::CAPTURING)),
            _ => self.allocate_from(lane, size, site),
        }
    }

    #[cold]
    fn allocate_in_scope(
        &self,
        queue: &Arc<Queue>,
        size: usize,
        site: &'static Location<'static>,
    ) -> Result<Allocation, Refusal> {
        let lane = queue.scope.lock().as_ref().map(|scope| Arc::clone(&scope.lane));
        let allocation = self.allocate_from(&lane.ok_or(refused(Code::CAPTURING))?, size, site)?;
        allocation.join_capture(queue).map_err(refused)?;
        Ok(allocation)
    }

    #[inline]
    fn allocate_from(
        &self,
        lane: &Arc<Lane>,
        size: usize,
        site: &'static Location<'static>,
    ) -> Result<Allocation, Refusal> {
        let shelved = || self.ledger().reissue(lane, lane.granted_size(size)?, size, site);
        let allocation = match shelved() {
            Some(grant) => self.hand_out(grant, size),
            None => return self.allocate_from_layers(lane, size, site),
        };
        self.retry.watch_use();
        Ok(allocation)
    }

    #[inline(never)]
    fn allocate_from_layers(
        &self,
        lane: &Arc<Lane>,
        size: usize,
        site: &'static Location<'static>,
    ) -> Result<Allocation, Refusal> {
        let tier = Tier::of(size);
        if tier == Tier::Large {
            self.clear_shelf(Shelf::take_large);
        }
        let Some(block) = lane.take_cached(tier, size) else {
            return self.allocate_after_miss(lane, size, site);
        };
        let allocation = self.grant(lane, tier, block, size, site);
        self.note_use();
        self.retry.watch_use();
        Ok(allocation)
    }

    fn grant(
        &self,
        lane: &Arc<Lane>,
        tier: Tier,
        block: Block<Device>,
        requested: usize,
        site: &'static Location<'static>,
    ) -> Allocation {
        let (start, size, holder) = (block.addr.get(), block.size, Holder::Site(site));
        let slot = self.ledger().add(Entry { start, size, requested, holder });
        self.hand_out(Box::new(Granted { lane: Arc::clone(lane), tier, block, slot }), requested)
    }

    #[inline]
    fn hand_out(&self, grant: Grant, requested: usize) -> Allocation {
        self.tracker.note_grant(grant.block.addr.get(), requested, grant.block.size);
        if self.ledger().allocs().is_multiple_of(ALLOCATIONS_PER_POINT) {
            self.note_use();
        }
        Allocation::new(grant)
    }

    #[cold]
    fn allocate_after_miss(
        &self,
        lane: &Arc<Lane>,
        size: usize,
        site: &'static Location<'static>,
    ) -> Result<Allocation, Refusal> {
        let tier = Tier::of(size);
        let last_error = Cell::new(None);
        self.clear_shelf(Shelf::take_any);
        self.retire_lanes();
        let attempt = || {
            if size > self.most() {
                return Err(AllocError::TooLarge { requested: size, most: self.most() });
            }
            // Growing comes before waiting and borrowing, which tie streams together.
            let has_failed = last_error.get().is_some();
            if has_failed {
                self.clear_shelf(Shelf::take_any);
            }
            self.pending.collect(has_failed);
            match lane.allocate(tier, size) {
                Ok(block) => Ok(self.grant(lane, tier, block, size, site)),
                Err(error) => {
                    self.gpu.health().map_err(backend_error)?;
                    last_error.set(Some(error));
                    let may_borrow = has_failed && error.is_temporary();
                    may_borrow.then(|| self.borrow(lane, size, site)).flatten().ok_or(error)
                }
            }
        };
        let result = self.retry.persist(size, attempt, || {
            self.trim();
            if matches!(last_error.get(), Some(AllocError::Exhausted { .. })) {
                self.gpu.driver.trim_own_pool();
            }
        });
        self.note_use();
        result
    }

    /// Finds room between other lanes' or tiers' live blocks. The block goes back where it was.
    fn borrow(
        &self,
        borrower: &Arc<Lane>,
        size: usize,
        site: &'static Location<'static>,
    ) -> Option<Allocation> {
        let mut lenders = self.lanes();
        // A capture cannot wait for another stream, and its free blocks are not free.
        lenders.retain(|it| !it.is_private && !borrower.is_private && !Arc::ptr_eq(it, borrower));
        lenders.insert(0, Arc::clone(borrower));
        lenders.iter().find_map(|lane| {
            // Failing later would free the block, which wakes this very waiter.
            if !Arc::ptr_eq(lane, borrower) && lane.cannot_be_fenced() {
                return None;
            }
            let take = |tier| Some((tier, lane.take_cached(tier, size)?));
            let (tier, block) = take(Tier::Small).or_else(|| take(Tier::Large))?;
            let allocation = self.grant(lane, tier, block, size, site);
            let ordered = borrower.queue.as_ref().map(|it| allocation.use_on(it, Access::Write));
            ordered.is_none_or(|result| result.is_ok()).then_some(allocation)
        })
    }

    /// Takes a block back. `uses` are those on other streams than its lane's.
    #[inline]
    pub(super) fn free(&self, grant: Grant, uses: Vec<Use>) {
        self.tracker.note_release(grant.block.addr.get());
        let unshelved = if !uses.is_empty() || grant.lane.passes_through() {
            self.ledger().remove(grant.slot);
            self.pending.add(grant, uses);
            None
        } else {
            self.ledger().shelve(grant)
        };
        if let Some(grant) = unshelved {
            // SAFETY: the grant ends here, and no other stream's work is unordered with the lane's.
            unsafe { grant.lane.release(grant.tier, grant.block) };
            self.note_use();
        }
        self.retry.wake_waiters();
    }

    fn clear_shelf(&self, take: fn(&mut Shelf) -> Taken) {
        let _alone = self.clearing.lock();
        for _ in 0..SETS {
            let taken = self.ledger().take_from_shelf(take);
            // SAFETY: as in `free`, which put it there.
            let release = |grant: Grant| unsafe { grant.lane.release(grant.tier, grant.block) };
            if taken.into_iter().flatten().map(release).count() == 0 {
                return;
            }
        }
    }

    /// Waits for the work on freed blocks, and gives back all that it can. Wakes nobody.
    pub(crate) fn trim(&self) -> usize {
        if self.gpu.health().is_err() {
            return 0;
        }
        let before = self.limited().held();
        self.clear_shelf(Shelf::take_any);
        self.pending.collect(true);
        // Blocks that pass through have reached the driver by now.
        let passed = before.saturating_sub(self.limited().held());
        let given =
            self.retire_lanes() + self.lanes().iter().map(|lane| lane.trim()).sum::<usize>();
        self.note_use();
        passed + given
    }

    #[inline(never)]
    pub(crate) fn note_use(&self) {
        self.timeline.note(self.ledger().in_use(), self.limited().held(), self.limited().limit());
    }

    pub(crate) fn stats(&self) -> Stats {
        Stats {
            bytes_limit: self.limited().limit(),
            bytes_held: self.limited().held(),
            max_bytes_held: self.limited().peak(),
            num_retries: self.retry.num_retries(),
            num_failures: self.retry.num_failures(),
            ..self.ledger().stats()
        }
    }

    pub(crate) fn reset_stats(&self) {
        if !self.gpu.is_forked() {
            self.ledger().reset();
            self.limited().reset_peak();
            self.retry.reset_counts();
        }
    }
}
