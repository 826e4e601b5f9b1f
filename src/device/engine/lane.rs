//! One stream's share of a store: its pool and caches, and the ledger of what it has handed out.

use super::backend::Backing;
use super::cache::{
    Cache, Caches, CachesSource, GraphCache, LARGEST_SMALL, MappedCache, Owner, PassThrough,
    Reclaim, SegmentCache, Span, Tier, block_at,
};
use super::driver::Memory;
use super::ledger::{Holder, Ledger, Ledgers};
use super::lock::Lock;
use super::queue::Queue;
use super::supply::Supply;
use super::totals::Account;
use crate::device::balances::Charge;
use crate::layer::Pool;
use crate::sys::sync::AtomicBool;
use crate::sys::sync::Ordering::{Acquire, Release};
use std::any::Any;
use std::sync::Arc;

/// A block, and the way back for it.
pub(super) struct Grant {
    pub(super) lane: Arc<Lane>,
    pub(super) tier: Tier,
    pub(super) block: Span,
    /// Its place in the ledger.
    pub(super) slot: usize,
    /// `None` outside any budget, and once the block is freed.
    pub(super) charge: Option<Charge>,
}

impl Grant {
    /// Leaves the block in its lane's pool, and returns whether that has taken it.
    ///
    /// # Safety
    ///
    /// Only work on its lane's stream may still touch it, and after `true` it is not used again.
    #[inline]
    pub(super) unsafe fn leave_in_pool(&self) -> bool {
        // The pool would give a block that was borrowed from the other tier back to the wrong one.
        // SAFETY: the block is one of the cache for its size, and the rest is the caller's promise.
        self.tier == Tier::of(self.block.len())
            && unsafe { self.lane.pool.keep(block_at(&self.block)) }
    }

    /// Returns the block to its cache.
    ///
    /// # Safety
    ///
    /// Only work on its lane's stream may still touch it, and it is not used again.
    pub(super) unsafe fn release(&self) {
        // SAFETY: the block goes back to the cache that granted it, and the rest is the caller's promise.
        unsafe { self.lane.caches.of(self.tier).release(self.block.clone()) };
    }
}

/// Aligned, so that its reference count shares no cache line with another lane's.
#[repr(align(128))]
pub(crate) struct Lane {
    pub(super) supply: &'static Supply,
    /// `None` if no stream may still touch its free blocks, as with pinned memory.
    pub(crate) queue: Option<Arc<Queue>>,
    /// For a lane that serves one capture and no later request, the lane of its stream.
    parent: Option<Arc<Lane>>,
    /// A graph's lane uses its parent's.
    pub(super) ledger: &'static Ledger,
    ledgers: &'static Ledgers,
    pub(super) caches: Arc<Caches>,
    /// Dropped blocks, kept whole. It is flushed before the lane grows, and before a trim.
    pool: Pool<CachesSource>,
    /// Locked while blocks are on their way from the pool, so that a request does not fail for want of them.
    flushing: Lock<()>,
    /// A graph refers to the lane's memory, free blocks included.
    in_graph: AtomicBool,
}

impl Lane {
    pub(super) fn new(
        supply: &'static Supply,
        ledgers: &'static Ledgers,
        queue: Option<Arc<Queue>>,
    ) -> Arc<Self> {
        let maps = supply.backing == Backing::Mapped && supply.memory == Memory::Card;
        let ledger = ledgers.open(&supply.totals);
        let caches = Caches::new(supply, |tier| -> Box<dyn Cache> {
            let owner = Owner { supply, queue: queue.clone(), account: ledger.account };
            match supply.gpu.driver.page_size().filter(|_| maps) {
                Some(page) => Box::new(MappedCache::new(owner, page)),
                None if supply.backing == Backing::PassThrough => Box::new(PassThrough::new(owner)),
                None => Box::new(SegmentCache::new(owner, tier)),
            }
        });
        let cap = if supply.backing == Backing::PassThrough { 0 } else { usize::MAX };
        let caches = Arc::new(caches);
        Arc::new(Self {
            supply,
            queue,
            parent: None,
            ledger,
            ledgers,
            pool: Pool::new(CachesSource(Arc::clone(&caches)), "lane", cap),
            caches,
            flushing: Lock::new(()),
            in_graph: AtomicBool::new(false),
        })
    }

    pub(super) fn for_graph(parent: &Arc<Self>) -> Arc<Self> {
        let (supply, account) = (parent.supply, parent.account());
        let caches = Caches::new(supply, |_| -> Box<dyn Cache> {
            let owner = Owner { supply, queue: parent.queue.clone(), account };
            match supply.backing {
                Backing::PassThrough => Box::new(PassThrough::new(owner)),
                _ => Box::new(GraphCache::new(Arc::clone(&parent.caches))),
            }
        });
        let caches = Arc::new(caches);
        Arc::new(Self {
            supply,
            queue: parent.queue.clone(),
            parent: Some(Arc::clone(parent)),
            ledger: parent.ledger,
            ledgers: parent.ledgers,
            pool: Pool::new(CachesSource(Arc::clone(&caches)), "graph", 0),
            caches,
            flushing: Lock::new(()),
            in_graph: AtomicBool::new(true),
        })
    }

    #[inline]
    pub(super) fn account(&self) -> &'static Account {
        self.ledger.account
    }

    /// Whether it was made for a graph, which may be gone by now.
    #[inline]
    pub(crate) fn is_private(&self) -> bool {
        self.parent.is_some()
    }

    /// The lane that serves its stream outside captures.
    pub(super) fn of_stream(&self) -> &Self {
        self.parent.as_deref().unwrap_or(self)
    }

    /// The start of a dropped block of just this size, and its slot in the ledger.
    #[inline]
    pub(super) fn reissue(
        &self,
        (size, requested): (usize, usize),
        holder: &Holder,
    ) -> Option<(usize, usize)> {
        let take = || self.pool.take(size..=size, 1).map(|block| block.addr.get());
        self.ledger.reissue((size, requested), holder, take)
    }

    /// Lets the pooled blocks of this tier, and any larger ones, merge in the caches.
    pub(super) fn flush_pool(&self, from: Tier) {
        let lane = self.of_stream();
        // Only the pass-through cache allocates in a release, and its pool keeps nothing.
        let _alone = lane.flushing.lock_without_allocating();
        lane.pool.flush_from(if from == Tier::Small { 1 } else { LARGEST_SMALL + 1 });
    }

    /// Whether a graph refers to this lane's memory, free blocks included.
    pub(crate) fn serves_graph(&self) -> bool {
        // ORDERING: Acquire pairs with the Release in `end_of_graph`, so that whatever reuses the
        // memory follows the graph's last launch. Model: `device::end_of_a_graph_against_trim`.
        self.in_graph.load(Acquire)
    }

    pub(super) fn end_of_graph(&self) {
        // ORDERING: Release pairs with the Acquire in `serves_graph`, which names the model.
        self.in_graph.store(false, Release);
    }

    /// Returns the bytes that reached the driver. The caller has locked `releasing`.
    pub(super) fn give_back(&self, reclaim: Reclaim<'_>) -> usize {
        if self.serves_graph() {
            return 0;
        }
        self.caches.iter().fold(0, |given, cache| match reclaim.wanted.saturating_sub(given) {
            0 => given,
            wanted => given + cache.give_back(Reclaim { wanted, ..reclaim }),
        })
    }

    /// The cache of `tier`, if it is made of the driver's plain allocations.
    pub(super) fn segment_cache(&self, tier: Tier) -> Option<&SegmentCache> {
        (self.caches.of(tier) as &dyn Any).downcast_ref()
    }

    /// Moves idle segments to `receiver`, which costs no driver call that could wait.
    pub(super) fn move_idle_segments(&self, receiver: &Self) {
        for tier in Tier::BOTH {
            if let [Some(from), Some(to)] = [self, receiver].map(|it| it.segment_cache(tier)) {
                from.move_idle_segments(to);
            }
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.caches.iter().all(|cache| cache.is_empty())
    }

    /// The stretches of memory that the lane has: segments, or runs of mapped handles. A graph's
    /// lie within its parent's.
    pub(crate) fn segments(&self) -> Vec<Span> {
        let mut segments = Vec::new();
        self.caches.iter().for_each(|cache| cache.list(&mut segments));
        segments
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        if !self.is_private() {
            self.ledgers.close(self.ledger);
        }
    }
}
