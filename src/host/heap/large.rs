//! Blocks that are too large or too aligned for a slab. They come straight from the layers.
//!
//! A block may start a little way into its first unit: its *colour*. The range that the layers
//! know follows from the block's address and size.

use super::{Heap, Owned, Victims};
use crate::host::geometry::UNIT;
use crate::layer::Refusal;
use crate::source::{Addr, Block, Host, Request, Source};

/// How a request for a large block was served.
pub(crate) enum Served {
    New(Block<Host>),
    /// The block that it was to replace has the new size, and is at this address now.
    Resized(usize),
}

impl<B: Source<Space = Host>> Heap<B> {
    /// A block, with every retry and wait. `colour` is below a unit, and keeps the alignment.
    ///
    /// Each try first resizes the block that is `replaced`, since that needs less room.
    ///
    /// # Safety
    ///
    /// `replaced` has the address and the size of a live large block with the request's alignment.
    #[inline]
    pub(crate) unsafe fn allocate_large(
        &self,
        own: Option<Owned<'_>>,
        request: Request,
        colour: usize,
        replaced: Option<(usize, usize)>,
    ) -> Result<Served, Refusal> {
        let size = request.size();
        let coloured = |colour: usize| request.with_size(size.saturating_add(colour));
        let attempt = || {
            if let Some((addr, old_size)) = replaced
                // SAFETY: the range is the one that the pool granted, and the caller vouches for it.
                && let Ok(range) = unsafe { self.pool().resize(self.range_of(addr, old_size), coloured(addr % UNIT)) }
            {
                return Ok(Served::Resized(range.addr.get() + addr % UNIT));
            }
            let range = self.pool().allocate(coloured(colour))?;
            let dirty = range.dirty.saturating_sub(colour).min(size);
            Ok(Served::New(Block { addr: range.addr.offset(colour), size, dirty }))
        };
        let served = self.stack.persist(size, attempt, || self.reclaim(own, Victims::All))?;
        let freed = match (&served, replaced) {
            (Served::Resized(_), Some((_, old_size))) => self.rounded(old_size),
            _ => 0,
        };
        self.count_directly(own, freed, self.rounded(size));
        if freed > size {
            self.stack.wake_waiters();
        }
        Ok(served)
    }

    /// # Safety
    ///
    /// `addr` is a live large block that was asked for with `size`, and is not used again.
    pub(crate) unsafe fn release_large(&self, own: Option<Owned<'_>>, addr: usize, size: usize) {
        self.count_directly(own, self.rounded(size), 0);
        // SAFETY: the range is the one that the stack granted, and the caller gives it up.
        unsafe { self.stack.release(self.range_of(addr, size)) };
    }

    fn range_of(&self, addr: usize, size: usize) -> Block<Host> {
        Block::new(Addr::new(addr - addr % UNIT), self.rounded(size + addr % UNIT))
    }

    fn rounded(&self, size: usize) -> usize {
        // A size that was granted once does not overflow.
        self.stack.granted_size(size).unwrap_or(size)
    }
}
