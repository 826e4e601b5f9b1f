//! One stream's cache: the shared layers, and the sizes that suit a GPU.

use super::arena::Arena;
use super::backend::{Backing, Device};
use super::driver::ALIGN;
use super::gate::Gate;
use super::queue::Queue;
use crate::layer::{Buffered, Pool};
use crate::source::{AllocError, Block, Request, Source};
use crate::sys::sync::AtomicUsize;
use crate::sys::sync::Ordering::Relaxed;
use std::ops::Range;
use std::sync::{Arc, Weak};

const MIB: usize = 1 << 20;
/// Blocks up to this size have segments of their own, so that they cannot pin a large one.
const LARGEST_SMALL: usize = MIB;
const POOL_CAP: usize = 4 * MIB;
/// Blocks of under half this size share a segment of this size.
const SHARED_SEGMENT: usize = 20 * MIB;

/// How many times its peak a lane may give back to avoid a new one.
const CHURN_PER_PEAK: usize = 8;

fn small_segment(_size: usize, _reserved: usize) -> usize {
    2 * MIB
}

fn large_segment(size: usize, _reserved: usize) -> usize {
    if size < SHARED_SEGMENT / 2 { SHARED_SEGMENT } else { size }
}

fn small_reservation(_size: usize, _reserved: usize) -> usize {
    1024 * MIB
}

fn large_reservation(_size: usize, _reserved: usize) -> usize {
    MIB.saturating_mul(256 * 1024)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tier {
    Small,
    Large,
}

impl Tier {
    #[inline]
    pub(super) fn of(size: usize) -> Self {
        if size <= LARGEST_SMALL { Self::Small } else { Self::Large }
    }
}

#[expect(clippy::large_enum_variant, reason = "the large variant is the usual one")]
enum Cache {
    Tiers { small: Pool<Buffered<Gate>>, large: Buffered<Gate> },
    None(Gate),
}

pub(crate) struct Lane {
    pub(crate) arena: &'static Arena,
    /// `None` for pinned memory, whose free blocks no stream may still touch.
    pub(crate) queue: Option<Arc<Queue>>,
    /// It serves one capture, and no later request.
    pub(super) is_private: bool,
    cache: Cache,
    /// Bytes given back so far to avoid a new peak.
    // ORDERING: Relaxed throughout. Only a figure.
    churn: AtomicUsize,
}

impl Lane {
    pub(super) fn new(
        arena: &'static Arena,
        queue: Option<Arc<Queue>>,
        is_private: bool,
    ) -> Arc<Self> {
        Arc::new_cyclic(|lane: &Weak<Self>| {
            let gate = || Gate::new(arena.limited(), lane.clone(), queue.clone(), is_private);
            let tier = |segment: fn(usize, usize) -> usize, reservation| {
                let maps = arena.limited().paging().is_some();
                Buffered::new(gate(), ALIGN).with_segment_size(if maps {
                    reservation
                } else {
                    segment
                })
            };
            let cache = match arena.backing {
                Backing::PassThrough => Cache::None(gate()),
                _ => Cache::Tiers {
                    small: Pool::new(tier(small_segment, small_reservation), "device", POOL_CAP)
                        .with_largest_block(LARGEST_SMALL),
                    large: tier(large_segment, large_reservation),
                },
            };
            Self { arena, queue, is_private, cache, churn: AtomicUsize::new(0) }
        })
    }

    /// Serves a request without the driver.
    #[inline]
    pub(super) fn take_cached(&self, tier: Tier, size: usize) -> Option<Block<Device>> {
        let Cache::Tiers { small, large } = &self.cache else { return None };
        match tier {
            Tier::Small => small
                .take_cached(size)
                .or_else(|| small.inner().take_cached(small.granted_size(size)?, usize::MAX)),
            Tier::Large => large.take_cached(size, self.largest_to_split(size)),
        }
    }

    /// On a card that is nearly full, a small block must not pin a large idle segment.
    #[inline]
    fn largest_to_split(&self, size: usize) -> usize {
        match self.arena.is_tight() && !self.is_private {
            true => size.saturating_mul(2).max(SHARED_SEGMENT),
            false => usize::MAX,
        }
    }

    pub(super) fn allocate(&self, tier: Tier, size: usize) -> Result<Block<Device>, AllocError> {
        match (&self.cache, tier) {
            (Cache::Tiers { small, .. }, Tier::Small) => small.allocate(Request::new(size)),
            (Cache::Tiers { large, .. }, Tier::Large) => {
                large.give_back_loose_fits(size, self.largest_to_split(size));
                large.allocate(Request::new(size))
            }
            (Cache::None(gate), _) => gate.allocate(Request::new(size)),
        }
    }

    #[inline]
    pub(crate) fn granted_size(&self, size: usize) -> Option<usize> {
        match (&self.cache, Tier::of(size)) {
            (Cache::Tiers { small, .. }, Tier::Small) => small.granted_size(size),
            (Cache::Tiers { large, .. }, Tier::Large) => large.granted_size(size),
            (Cache::None(gate), _) => gate.granted_size(size),
        }
    }

    /// Whether `release` would call the driver.
    #[inline]
    pub(super) fn passes_through(&self) -> bool {
        matches!(self.cache, Cache::None(_))
    }

    /// # Safety
    ///
    /// The block is a live one from this tier. Only work on the lane's stream may still touch it.
    #[inline]
    pub(super) unsafe fn release(&self, tier: Tier, block: Block<Device>) {
        // SAFETY: the block goes back to the source that granted it.
        unsafe {
            match (&self.cache, tier) {
                (Cache::Tiers { small, .. }, Tier::Small) => small.release(block),
                (Cache::Tiers { large, .. }, Tier::Large) => large.release(block),
                (Cache::None(gate), _) => gate.release(block),
            }
        }
    }

    /// Gives idle memory back rather than let the heap pass its earlier peak. A lane that keeps
    /// needing what it gave back grows after all, so a steady workload stops calling the driver.
    pub(super) fn before_growth(&self, bytes: usize) {
        let Cache::Tiers { large, .. } = &self.cache else { return };
        let limited = self.arena.limited();
        let excess = limited.held().saturating_add(bytes).saturating_sub(limited.peak());
        // Mapped ranges merge and grow in place, so holes punched in them would only be refilled.
        if excess == 0 || self.is_private || limited.paging().is_some() {
            return;
        }
        let churn = self.churn.load(Relaxed);
        let given =
            if churn / CHURN_PER_PEAK < limited.peak() { large.give_back(excess) } else { 0 };
        self.churn.store(churn.saturating_add(given), Relaxed);
    }

    fn gates(&self) -> impl Iterator<Item = &Gate> {
        let (first, second) = match &self.cache {
            Cache::Tiers { small, large } => (small.inner().inner(), Some(large.inner())),
            Cache::None(gate) => (gate, None),
        };
        std::iter::once(first).chain(second)
    }

    pub(crate) fn held(&self) -> usize {
        self.gates().map(Gate::held).sum()
    }

    /// Whether a graph refers to this lane's memory, free blocks included.
    pub(crate) fn serves_graph(&self) -> bool {
        self.gates().any(Gate::is_shut)
    }

    pub(super) fn end_of_graph(&self) {
        self.gates().for_each(Gate::open);
    }

    /// Waits for the stream if there is something to give back. Returns the bytes given back.
    pub(super) fn trim(&self) -> usize {
        let before = self.held();
        // Emptying the cache of a stream that is being captured would free nothing.
        if before == 0 || self.serves_graph() || self.cannot_be_fenced() {
            return 0;
        }
        match &self.cache {
            Cache::Tiers { small, large } => small.trim() + large.trim(),
            Cache::None(gate) => gate.trim(),
        };
        before.saturating_sub(self.held())
    }

    pub(super) fn cannot_be_fenced(&self) -> bool {
        self.queue.as_ref().is_some_and(|queue| queue.fence().is_err())
    }

    /// The stretches of memory that the lane holds: segments, or runs of mapped pages.
    pub(crate) fn segments(&self) -> Vec<Range<usize>> {
        let mut segments = Vec::new();
        if let Cache::Tiers { small, large } = &self.cache {
            small.inner().for_each_held(|run| segments.push(run));
            large.for_each_held(|run| segments.push(run));
        }
        segments
    }
}
