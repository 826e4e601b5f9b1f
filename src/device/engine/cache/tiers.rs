//! What every cache offers, and a lane's pair of them.

use super::owner::Reclaim;
use crate::device::engine::backend::Device;
use crate::device::engine::driver::ALIGN;
use crate::device::engine::supply::Supply;
use crate::layer::Buffered;
use crate::source::{Addr, AllocError, Block, Request, Source};
use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

pub(super) const MIB: usize = 1 << 20;
/// Blocks up to this size have a cache of their own, so that they cannot pin large segments.
pub(crate) const LARGEST_SMALL: usize = MIB;

/// Device addresses.
pub(crate) type Span = Range<usize>;

#[inline]
pub(crate) fn block_at(span: &Span) -> Block<Device> {
    Block::new(Addr::new(span.start), span.len())
}

pub(super) fn span_of(block: Block<Device>) -> Span {
    block.addr.get()..block.addr.get() + block.size
}

// A whole word, so that a buffer has no padding and is copied word by word.
#[repr(usize)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tier {
    Small,
    Large,
}

impl Tier {
    pub(crate) const BOTH: [Self; 2] = [Self::Small, Self::Large];

    #[inline]
    pub(crate) fn of(size: usize) -> Self {
        if size <= LARGEST_SMALL { Self::Small } else { Self::Large }
    }
}

pub(crate) trait Cache: Any + Send + Sync {
    /// Serves a request without the driver. `size` is a granted size.
    fn take(&self, size: usize, is_tight: bool) -> Option<Span>;

    /// Serves a request that `take` could not, without waiting for the GPU. `was_refused` says
    /// that the card or the limit has already refused it once.
    fn grow(&self, size: usize, was_refused: bool) -> Result<Span, AllocError>;

    /// Never calls the driver.
    ///
    /// # Safety
    ///
    /// The block is a live one from this cache. Only work on the lane's stream may still touch it.
    unsafe fn release(&self, block: Span);

    /// Returns the bytes that reached the driver.
    fn give_back(&self, reclaim: Reclaim<'_>) -> usize;

    /// Adds the stretches of memory that it has.
    fn list(&self, spans: &mut Vec<Span>);

    fn is_empty(&self) -> bool;

    /// The host has just waited for the lane's stream.
    fn tidy(&self) {}
}

/// A cache for each tier.
pub(crate) struct Caches {
    supply: &'static Supply,
    tiers: [Box<dyn Cache>; 2],
}

impl Caches {
    pub(crate) fn new(supply: &'static Supply, make: impl FnMut(Tier) -> Box<dyn Cache>) -> Self {
        Self { supply, tiers: Tier::BOTH.map(make) }
    }

    pub(crate) fn of(&self, tier: Tier) -> &dyn Cache {
        &*self.tiers[tier as usize]
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &dyn Cache> {
        self.tiers.iter().map(|cache| &**cache)
    }

    /// Serves a request for a granted size from its tier, without waiting for the GPU.
    pub(crate) fn allocate(&self, size: usize, was_refused: bool) -> Result<Span, AllocError> {
        let cache = self.of(Tier::of(size));
        let cached = cache.take(size, self.supply.is_tight_with(0));
        cached.map_or_else(|| cache.grow(size, was_refused), Ok)
    }
}

/// A lane's caches, as the source of its pool and of its graphs. Only work on the lane's stream may
/// still touch a block that is released to it.
pub(crate) struct CachesSource(pub(crate) Arc<Caches>);

// SAFETY: each block is one of the cache for its size, and goes back to that cache.
unsafe impl Source for CachesSource {
    type Space = Device;

    #[inline]
    fn quantum(&self) -> usize {
        ALIGN
    }

    fn allocate(&self, request: Request) -> Result<Block<Device>, AllocError> {
        self.0.allocate(request.size(), false).map(|span| block_at(&span))
    }

    unsafe fn release(&self, block: Block<Device>) {
        // SAFETY: the caller's promise. A graph is launched only on its lane's stream.
        unsafe { self.0.of(Tier::of(block.size)).release(span_of(block)) };
    }
}

/// Moves segments that have no live block out of `segments`, until they have `wanted` bytes. Each
/// is then one live block.
pub(super) fn take_idle<S: Source>(
    ranges: &Buffered<S>,
    segments: &mut Vec<Span>,
    mut wanted: usize,
) -> Vec<Span> {
    let is_taken = |segment: &mut Span| {
        let is_taken = wanted != 0 && ranges.allocate_at(segment);
        wanted = wanted.saturating_sub(if is_taken { segment.len() } else { 0 });
        is_taken
    };
    if ranges.cached_bytes() == 0 {
        Vec::new()
    } else {
        segments.extract_if(.., is_taken).collect()
    }
}
