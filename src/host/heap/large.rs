//! Blocks that are too large or too aligned for a slab. They come straight from the layers.
//!
//! A block may start a little way into its first unit: its *colour*. The range that the layers
//! know follows from the block's address and size.

use super::{Heap, Owned, Victims};
use crate::host::geometry::UNIT;
use crate::layer::Refusal;
use crate::source::{Addr, Block, Host, Request, Source};

impl<B: Source<Space = Host>> Heap<B> {
    /// A block, with every retry and wait. `colour` is below a unit, and keeps the alignment.
    pub(crate) fn allocate_large(
        &self,
        own: Option<Owned<'_>>,
        request: Request,
        colour: usize,
    ) -> Result<Block<Host>, Refusal> {
        let size = request.size();
        let attempt = || self.pool().allocate(request.with_size(size.saturating_add(colour)));
        let range = self.stack.persist(size, attempt, || self.reclaim(own, Victims::All))?;
        self.count_directly(own, 0, self.rounded(size));
        Ok(Block {
            addr: range.addr.offset(colour),
            size,
            dirty: range.dirty.saturating_sub(colour).min(size),
        })
    }

    /// # Safety
    ///
    /// `addr` is a live large block that was asked for with `size`, and is not used again.
    pub(crate) unsafe fn release_large(&self, own: Option<Owned<'_>>, addr: usize, size: usize) {
        self.count_directly(own, self.rounded(size), 0);
        // SAFETY: the range is the one that the stack granted, and the caller gives it up.
        unsafe { self.stack.release(self.range_of(addr, size)) };
    }

    /// Resizes without a copy and without waiting. On `None` the block is unchanged.
    ///
    /// # Safety
    ///
    /// `addr` is a live large block that was asked for with `size` and the request's alignment.
    pub(crate) unsafe fn resize_large(
        &self,
        own: Option<Owned<'_>>,
        addr: usize,
        size: usize,
        request: Request,
    ) -> Option<usize> {
        let coloured = request.with_size(request.size().checked_add(addr % UNIT)?);
        // SAFETY: the range is the one that the stack granted, and the caller vouches for it.
        let resized = unsafe { self.stack.resize(self.range_of(addr, size), coloured) }.ok()?;
        self.count_directly(own, self.rounded(size), self.rounded(request.size()));
        Some(resized.addr.get() + addr % UNIT)
    }

    fn range_of(&self, addr: usize, size: usize) -> Block<Host> {
        Block::new(Addr::new(addr - addr % UNIT), self.rounded(size + addr % UNIT))
    }

    fn rounded(&self, size: usize) -> usize {
        // A size that was granted once does not overflow.
        self.stack.granted_size(size).unwrap_or(size)
    }
}
