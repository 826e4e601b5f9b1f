//! One kind of a device's memory, and the path of a request that the caches can serve.

use super::allocation::{Allocation, Grant, Granted};
use super::backend::{Backend, Backing, backend_error};
use super::cache::Span;
use super::driver::{ALIGN, Code, Memory};
use super::gpu::Gpu;
use super::lane::{Lane, Tier};
use super::ledger::{Entry, Holder};
use super::pending::Pending;
use super::queue::{Capturer, Queue};
use super::shelf::Shelf;
use super::supply::Supply;
use super::uses::Use;
use crate::accounts::Timeline;
use crate::layer::{Limited, Refusal, Retry, Tracker};
use crate::stats::Stats;
use crate::sys::Locked;
use crate::sys::sync::Ordering::Relaxed;
use crossbeam_utils::CachePadded;
use std::sync::Arc;
use std::time::Duration;

/// How often a lane adds to the timeline when nothing else makes it. That reads the clock and
/// every other lane's count.
const ALLOCATIONS_PER_POINT: u64 = 1024;
/// A lane looks at the listeners' threshold each time that its use moves by this part of the limit.
const WATCHES_PER_LIMIT: usize = 256;

pub(crate) struct Store {
    pub(crate) gpu: &'static Gpu,
    pub(crate) backing: Backing,
    pub(crate) memory: Memory,
    /// The most that the driver could ever grant.
    pub(crate) capacity: usize,
    /// For pinned memory, the store that has the device's streams.
    pub(super) card: Option<&'static Store>,
    pub(crate) retry: Retry<Supply>,
    /// A lane leaves only in `retire_lanes`, so no buffer's drop is ever the lane's too.
    pub(super) lanes: CachePadded<Locked<Vec<Arc<Lane>>>>,
    pub(super) pending: CachePadded<Pending>,
    /// Locked while memory is on its way out, so that a request does not fail for want of it.
    pub(super) releasing: Locked<()>,
    pub(crate) tracker: Tracker,
    pub(crate) timeline: CachePadded<Timeline>,
}

pub(super) fn refused(code: Code) -> Refusal {
    Refusal { error: backend_error(code), waited: Duration::ZERO }
}

impl Store {
    /// The card's memory, or with `card` the pinned memory beside it.
    pub(crate) fn new(
        gpu: &'static Gpu,
        card: Option<&'static Self>,
        backing: Backing,
        wait: Duration,
    ) -> Self {
        let (memory, capacity) = match card {
            None => (Memory::Card, gpu.driver.capacity()),
            Some(_) => (Memory::Pinned, isize::MAX as usize),
        };
        Self {
            gpu,
            backing,
            memory,
            capacity,
            card,
            retry: Retry::new(Supply::new(gpu, memory), wait),
            lanes: CachePadded::new(Locked::new(Vec::new())),
            pending: CachePadded::new(Pending::new()),
            releasing: Locked::new(()),
            tracker: Tracker::new(|_| ()),
            timeline: CachePadded::new(Timeline::new()),
        }
    }

    #[inline]
    pub(crate) fn supply(&self) -> &Supply {
        self.retry.inner()
    }

    #[inline]
    pub(crate) fn limited(&self) -> &Limited<Backend> {
        &self.supply().limited
    }

    pub(crate) fn pending_bytes(&self) -> usize {
        self.pending.bytes()
    }

    #[inline]
    pub(super) fn most(&self) -> usize {
        self.limited().limit().map_or(self.capacity, |limit| limit.min(self.capacity))
    }

    /// Whether the heap has come close to the end of the card or the limit, or would with `more`.
    #[inline]
    pub(super) fn is_tight_with(&self, more: usize) -> bool {
        let held = self.limited().held().saturating_add(more);
        self.limited().peak().max(held) > self.most() / 4 * 3
    }

    /// The bytes that a request for `size`, which is not zero, gets.
    #[inline]
    pub(crate) fn granted_size(&self, size: usize) -> Option<usize> {
        match self.backing {
            Backing::PassThrough => Some(size),
            _ => size.checked_next_multiple_of(ALIGN),
        }
    }

    /// Grants `size` bytes for use on the stream of `lane`, which is the calling thread's.
    #[inline]
    pub(crate) fn allocate(
        &self,
        lane: &Arc<Lane>,
        size: usize,
        holder: &Holder,
    ) -> Result<Allocation, Refusal> {
        self.gpu.health().map_err(refused)?;
        if size == 0 {
            return Ok(Allocation::empty());
        }
        let Some(queue) = &lane.queue else { return self.allocate_from(lane, size, holder) };
        match queue.capturer().map_err(refused)? {
            Capturer::Nobody => self.allocate_from(lane, size, holder),
            Capturer::Heap => self.allocate_in_scope(queue, size, holder),
            Capturer::Other => Err(refused(Code::CAPTURING)),
        }
    }

    #[cold]
    fn allocate_in_scope(
        &self,
        queue: &Arc<Queue>,
        size: usize,
        holder: &Holder,
    ) -> Result<Allocation, Refusal> {
        let lane = queue.scope.lock().as_ref().map(|scope| Arc::clone(&scope.lane));
        let lane = lane.ok_or(refused(Code::CAPTURING))?;
        let allocation = self.allocate_from_caches(&lane, size, holder)?;
        allocation.join_capture(queue).map_err(refused)?;
        Ok(allocation)
    }

    /// Like `allocate`, for a size that is not zero and a stream that nobody is capturing.
    #[inline]
    pub(crate) fn allocate_from(
        &self,
        lane: &Arc<Lane>,
        size: usize,
        holder: &Holder,
    ) -> Result<Allocation, Refusal> {
        match self
            .granted_size(size)
            .and_then(|granted| lane.ledger().reissue(granted, size, holder))
        {
            Some(grant) => Ok(self.hand_out(grant, size)),
            None => self.allocate_from_caches(lane, size, holder),
        }
    }

    #[inline(never)]
    fn allocate_from_caches(
        &self,
        lane: &Arc<Lane>,
        size: usize,
        holder: &Holder,
    ) -> Result<Allocation, Refusal> {
        let tier = Tier::of(size);
        if tier == Tier::Large {
            lane.take_off_shelf(Shelf::take_large);
        }
        let take = |granted| {
            let take = || lane.take(tier, granted, self.is_tight_with(0));
            // The shelf may be all that is in the way, and a miss takes locks that lanes share.
            take().or_else(|| {
                lane.take_off_shelf(match tier {
                    Tier::Small => Shelf::take_any,
                    Tier::Large => Shelf::take_every_large,
                });
                take()
            })
        };
        // What is freed while others wait is theirs first.
        let may_take = |_: &usize| self.retry.waiting_bytes() == 0;
        let Some(block) = self.granted_size(size).filter(may_take).and_then(take) else {
            return self.allocate_after_miss(lane, size, holder);
        };
        let allocation = self.grant(lane, tier, block, size, holder);
        self.note_large_change(lane, tier);
        Ok(allocation)
    }

    pub(super) fn grant(
        &self,
        lane: &Arc<Lane>,
        tier: Tier,
        block: Span,
        requested: usize,
        holder: &Holder,
    ) -> Allocation {
        let (start, size, holder) = (block.start, block.len(), holder.clone());
        let slot = lane.ledger().add(Entry { start, size, requested, holder });
        self.hand_out(Box::new(Granted { lane: Arc::clone(lane), tier, block, slot }), requested)
    }

    #[inline]
    fn hand_out(&self, grant: Grant, requested: usize) -> Allocation {
        self.tracker.note_grant(grant.block.start, requested, grant.block.len());
        let (account, ledger) = (grant.lane.account, grant.lane.ledger());
        let is_due = self.supply().census.note_growth(account)
            || ledger.allocs().is_multiple_of(ALLOCATIONS_PER_POINT);
        if is_due {
            self.note_use();
        }
        // ORDERING: Relaxed. It only says when to look.
        let drift = ledger.in_use().abs_diff(account.watched.load(Relaxed));
        // A large block that comes and goes shows no drift, since a free does not look.
        let drift = drift.max(grant.block.len());
        if is_due || self.limited().limit().is_some_and(|limit| drift > limit / WATCHES_PER_LIMIT) {
            account.watched.store(ledger.in_use(), Relaxed);
            self.retry.watch_use();
        }
        Allocation::new(grant)
    }

    /// Takes a block back. `uses` are those on other streams than its lane's.
    #[inline]
    pub(super) fn free(&self, grant: Grant, uses: Vec<Use>) {
        self.tracker.note_release(grant.block.start);
        let ledger = grant.lane.ledger();
        let unshelved = if !uses.is_empty() {
            ledger.remove(grant.slot);
            self.pending.add(grant, uses);
            None
        } else if grant.lane.has_shelf() {
            ledger.shelve(grant)
        } else {
            ledger.remove(grant.slot);
            Some(grant)
        };
        if let Some(grant) = unshelved {
            self.note_large_change(&grant.lane, grant.tier);
            // SAFETY: no other stream's work on the block is unordered with the lane's.
            unsafe { grant.release() };
        }
        self.retry.wake_waiters();
    }

    fn note_large_change(&self, lane: &Lane, tier: Tier) {
        if tier == Tier::Large && lane.account.timeline_points.take(lane.ledger().allocs()) {
            self.note_use();
        }
    }

    #[inline(never)]
    pub(crate) fn note_use(&self) {
        let (in_use, limited) = (self.supply().census.in_use(), self.limited());
        self.timeline.note(in_use, limited.held(), limited.limit());
    }

    /// The blocks in use, in order of address.
    pub(crate) fn entries(&self) -> Vec<Entry> {
        let accounts = self.supply().census.accounts();
        let mut entries: Vec<_> = accounts.flat_map(|account| account.ledger.entries()).collect();
        entries.sort_unstable_by_key(|entry| entry.start);
        entries
    }

    pub(crate) fn stats(&self) -> Stats {
        Stats {
            bytes_limit: self.limited().limit(),
            bytes_held: self.limited().held(),
            max_bytes_held: self.limited().peak(),
            num_retries: self.retry.num_retries(),
            num_failures: self.retry.num_failures(),
            ..self.supply().census.stats()
        }
    }

    pub(crate) fn reset_stats(&self) {
        if !self.gpu.is_forked() {
            self.supply().census.reset();
            self.limited().reset_peak();
            self.retry.reset_counts();
        }
    }
}
