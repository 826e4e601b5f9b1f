//! One stream's share of a store: its caches, and the ledger of what it has handed out.

use super::allocation::Grant;
use super::backend::Backing;
use super::cache::{Cache, GraphCache, MappedCache, PassThrough, Patience, SegmentCache, Span};
use super::census::Account;
use super::driver::Memory;
use super::ledger::Ledger;
use super::queue::Queue;
use super::shelf::{SETS, Shelf, Taken};
use super::store::Store;
use super::supply::Failures;
use crate::source::AllocError;
use crate::sys::Locked;
use crate::sys::sync::AtomicBool;
use crate::sys::sync::Ordering::{Acquire, Release};
use std::sync::Arc;

/// Blocks up to this size have a cache of their own, so that they cannot pin large segments.
const LARGEST_SMALL: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tier {
    Small,
    Large,
}

impl Tier {
    pub(super) const BOTH: [Self; 2] = [Self::Small, Self::Large];

    #[inline]
    pub(super) fn of(size: usize) -> Self {
        if size <= LARGEST_SMALL { Self::Small } else { Self::Large }
    }
}

/// Aligned, so that its reference count shares no cache line with another lane's.
#[repr(align(128))]
pub(crate) struct Lane {
    pub(crate) store: &'static Store,
    /// `None` if no stream may still touch its free blocks, as with pinned memory.
    pub(crate) queue: Option<Arc<Queue>>,
    /// For a lane that serves one capture and no later request, the lane of its stream.
    pub(super) parent: Option<Arc<Lane>>,
    /// A graph's lane uses its parent's.
    pub(super) account: &'static Account,
    caches: [Box<dyn Cache>; 2],
    /// Locked while blocks are off the shelf, so that a request does not fail for want of them.
    clearing: Locked<()>,
    /// A graph refers to the lane's memory, free blocks included.
    in_graph: AtomicBool,
}

impl Lane {
    pub(super) fn new(store: &'static Store, queue: Option<Arc<Queue>>) -> Arc<Self> {
        let maps = store.backing == Backing::Mapped && store.memory == Memory::Card;
        let caches = Tier::BOTH.map(|tier| -> Box<dyn Cache> {
            match store.gpu.driver.page_size().filter(|_| maps) {
                Some(page) => Box::new(MappedCache::new(page)),
                None if store.backing == Backing::PassThrough => Box::new(PassThrough::new()),
                None => Box::new(SegmentCache::new(tier)),
            }
        });
        let account = store.supply().census.open_account();
        let (clearing, in_graph) = (Locked::new(()), AtomicBool::new(false));
        Arc::new(Self { store, queue, parent: None, account, caches, clearing, in_graph })
    }

    pub(super) fn for_graph(parent: &Arc<Self>) -> Arc<Self> {
        let caches = Tier::BOTH.map(|_| -> Box<dyn Cache> {
            match parent.store.backing {
                Backing::PassThrough => Box::new(PassThrough::new()),
                _ => Box::new(GraphCache::new(Arc::clone(parent))),
            }
        });
        Arc::new(Self {
            store: parent.store,
            queue: parent.queue.clone(),
            parent: Some(Arc::clone(parent)),
            account: parent.account,
            caches,
            clearing: Locked::new(()),
            in_graph: AtomicBool::new(true),
        })
    }

    #[inline]
    pub(crate) fn ledger(&self) -> &'static Ledger {
        &self.account.ledger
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

    /// Whether dropped blocks may stay on the ledger's shelf.
    #[inline]
    pub(super) fn has_shelf(&self) -> bool {
        !self.is_private() && self.store.backing != Backing::PassThrough
    }

    fn cache(&self, tier: Tier) -> &dyn Cache {
        &*self.caches[tier as usize]
    }

    /// Serves a request for a granted size without the driver.
    pub(super) fn take(&self, tier: Tier, size: usize, is_tight: bool) -> Option<Span> {
        self.cache(tier).take(size, is_tight)
    }

    /// Serves a request for a granted size from its tier, without waiting for the GPU.
    pub(super) fn allocate(&self, size: usize, failures: &Failures) -> Result<Span, AllocError> {
        let cache = self.cache(Tier::of(size));
        let cached = cache.take(size, self.store.is_tight_with(0));
        cached.map_or_else(|| cache.grow(self, size, failures), Ok)
    }

    /// # Safety
    ///
    /// The block is a live one from this tier. Only work on the lane's stream may still touch it.
    pub(super) unsafe fn release(&self, tier: Tier, block: Span) {
        // SAFETY: the block goes back to the cache that granted it.
        unsafe { self.cache(tier).release(block) };
    }

    pub(super) fn clear_shelf(&self) {
        self.take_off_shelf(Shelf::take_any);
    }

    pub(super) fn take_off_shelf(&self, take: fn(&mut Shelf) -> Taken) {
        let _alone = self.of_stream().clearing.lock();
        for _ in 0..SETS {
            let taken = self.ledger().take_from_shelf(take);
            // SAFETY: only a block with no use on another stream is put on the shelf.
            let release = |grant: Grant| unsafe { grant.release() };
            if taken.into_iter().flatten().map(release).count() == 0 {
                return;
            }
        }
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

    /// Whether the work that is queued on the stream now has run. With full patience it waits.
    pub(super) fn has_run_its_work(&self, patience: Patience) -> bool {
        self.queue.as_ref().is_none_or(|queue| match patience {
            Patience::Full => queue.drain().is_ok(),
            _ => queue.is_idle(),
        })
    }

    /// Like `has_run_its_work`, for a call that will wait for every other stream too.
    pub(super) fn may_call_free(&self, patience: Patience) -> bool {
        self.has_run_its_work(patience) && (patience == Patience::Full || self.store.seems_idle())
    }

    /// Returns the bytes that reached the driver. The caller has locked the store's `releasing`.
    pub(super) fn give_back(&self, patience: Patience) -> usize {
        match self.serves_graph() {
            true => 0,
            false => self.caches.iter().map(|cache| cache.give_back(self, patience)).sum(),
        }
    }

    /// Moves idle segments to `heir`, which costs no driver call that could wait.
    pub(super) fn bequeath(&self, heir: &Self) {
        for tier in Tier::BOTH {
            if let [Some(from), Some(to)] = [self, heir].map(|it| it.cache(tier).as_segments()) {
                from.bequeath(self, to);
            }
        }
    }

    pub(super) fn tidy(&self) {
        self.caches.iter().for_each(|cache| cache.tidy(self));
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
            self.store.supply().census.close_account(self.account);
        }
    }
}
