//! Blocks that are too large or too aligned for a slab. They come from the layers, or from the
//! thread's recent ones.
//!
//! A block may start a little way into its first unit: its *colour*. The range that the layers
//! know follows from the block's address and size.

use super::recent::Coloured;
use super::{Heap, Owned, Victims};
use crate::host::geometry::{POOL_LARGEST, RECENT_BYTES, UNIT};
use crate::layer::Refusal;
use crate::source::{Block, Host, Request, Source};

const _: () = assert!(POOL_LARGEST <= RECENT_BYTES);

/// How a request for a large block was served.
pub(crate) enum Served {
    New(Block<Host>),
    /// The block that it was to replace has the new size, and is at this address now.
    Resized(usize),
}

impl<B: Source<Space = Host>> Heap<B> {
    /// A block that the thread has freed lately, if one would be granted for this layout.
    #[inline]
    pub(crate) fn reuse_large(&self, own: Owned<'_>, size: usize, align: usize) -> Option<usize> {
        if size > POOL_LARGEST {
            return None;
        }
        // The first test spares most blocks the rounding.
        let fits = |block: Coloured| {
            block.range_size.wrapping_sub(size) <= size / 8 + 2 * UNIT
                && block.addr & (align - 1) == 0
                && self.coloured(block.addr, size).range_size == block.range_size
        };
        let block = own.with_stash(|stash| stash.recent.take(fits))??;
        self.count_recent(own, 0, self.rounded(size));
        Some(block.addr)
    }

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
                && let Ok(range) = unsafe { self.pool().resize(self.coloured(addr, old_size).range(), coloured(addr % UNIT)) }
            {
                return Ok(Served::Resized(range.addr.get() + addr % UNIT));
            }
            let range = self.pool().allocate(coloured(colour))?;
            let dirty = range.dirty.saturating_sub(colour).min(size);
            Ok(Served::New(Block { addr: range.addr.offset(colour), size, dirty }))
        };
        let served = self.layers.persist(size, attempt, || self.reclaim(own, Victims::All))?;
        let freed = match (&served, replaced) {
            (Served::Resized(_), Some((_, old_size))) => self.rounded(old_size),
            _ => 0,
        };
        self.count_directly(own, freed, self.rounded(size));
        if freed > size {
            self.layers.wake_waiters();
        }
        Ok(served)
    }

    /// # Safety
    ///
    /// `addr` is a live large block that was asked for with `size`, and is not used again.
    pub(crate) unsafe fn release_large(&self, own: Option<Owned<'_>>, addr: usize, size: usize) {
        let block = self.coloured(addr, size);
        // A waiter that starts just after this check finds the block when it next reclaims.
        if let Some(own) = own
            && block.range_size <= POOL_LARGEST
            && self.layers.waiting_bytes() == 0
            // SAFETY: the range is the one that the stack granted, and the caller gives it up.
            && own.with_stash(|stash| unsafe { stash.recent.push(block, &self.layers) }).is_some()
        {
            return self.count_recent(own, self.rounded(size), 0);
        }
        self.count_directly(own, self.rounded(size), 0);
        // SAFETY: as above.
        unsafe { self.layers.release(block.range()) };
    }

    #[inline]
    fn coloured(&self, addr: usize, size: usize) -> Coloured {
        Coloured { addr, range_size: self.rounded(size + addr % UNIT) }
    }

    fn rounded(&self, size: usize) -> usize {
        // A size that was granted once does not overflow.
        self.layers.granted_size(size).unwrap_or(size)
    }
}
