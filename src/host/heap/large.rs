//! Blocks that are too large or too aligned for a slab. They come straight from the layers.

use super::{Heap, Owned, Victims};
use crate::layer::Refusal;
use crate::source::{Addr, Block, Host, Request, Source};

impl<B: Source<Space = Host>> Heap<B> {
    /// A block, with every retry and wait.
    pub(crate) fn allocate_large(
        &self,
        own: Option<Owned<'_>>,
        request: Request,
    ) -> Result<Block<Host>, Refusal> {
        let attempt = || self.pool().allocate(request);
        let block =
            self.stack.persist(request.size(), attempt, || self.reclaim(own, Victims::All))?;
        self.count_directly(own, 0, block.size);
        Ok(block)
    }

    /// # Safety
    ///
    /// `addr` is a live large block that was asked for with `size`, and is not used again.
    pub(crate) unsafe fn release_large(&self, own: Option<Owned<'_>>, addr: usize, size: usize) {
        let block = self.large_block(addr, size);
        self.count_directly(own, block.size, 0);
        // SAFETY: the block has the size that the stack granted, and the caller gives it up.
        unsafe { self.stack.release(block) };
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
        let block = self.large_block(addr, size);
        // SAFETY: the block has the size that the stack granted, and the caller vouches for it.
        let resized = unsafe { self.stack.resize(block, request) }.ok()?;
        self.count_directly(own, block.size, resized.size);
        Some(resized.addr.get())
    }

    fn large_block(&self, addr: usize, size: usize) -> Block<Host> {
        // A size that was granted once does not overflow.
        Block::new(Addr::new(addr), self.stack.granted_size(size).unwrap_or(size))
    }
}
