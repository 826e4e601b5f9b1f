//! Where memory comes from: the [`Source`] trait that backends and layers implement.
//!
//! A *backend* is a source that wraps nothing. A *layer* wraps an inner source and adds one
//! policy. Layers treat addresses as numbers and never read or write a block.

mod addr;
mod error;
mod paging;
mod request;

pub use addr::{Addr, Host};
pub use error::AllocError;
pub use paging::Paging;
pub(crate) use paging::whole_pages;
pub use request::{Block, Request, Usage};

/// Hands out blocks and takes them back, through a shared reference.
///
/// Only `quantum`, `allocate` and `release` are required. A source that needs `&mut self`
/// implements [`SourceMut`] instead.
///
/// # Safety
///
/// A granted block must be usable, overlap no other live block, be aligned to both the request
/// and the quantum, and have exactly the size that `granted_size` gives. Its bytes past
/// [`Block::dirty`] must be zero. No method may unwind. A source under a global allocator must
/// not call the global allocator.
pub unsafe trait Source {
    /// The memory space of the addresses, such as [`Host`].
    type Space;

    /// The power of two that every block's address and size is a multiple of. It never changes.
    fn quantum(&self) -> usize;

    /// The size of the block that a request for `size` bytes gets, or `None` on overflow.
    ///
    /// It is at least one quantum, and asking for a granted size gives the same size again.
    fn granted_size(&self, size: usize) -> Option<usize> {
        size.max(1).checked_next_multiple_of(self.quantum())
    }

    /// Grants a block.
    fn allocate(&self, request: Request) -> Result<Block<Self::Space>, AllocError>;

    /// Takes a block back.
    ///
    /// # Safety
    ///
    /// `block` has the address and size of a live block from this source, and is not used again.
    unsafe fn release(&self, block: Block<Self::Space>);

    /// Changes a block's size without copying it, and keeps its contents. The block may move.
    ///
    /// On an error the block is unchanged. [`AllocError::Unsupported`] tells the caller to
    /// allocate, copy and release instead.
    ///
    /// # Safety
    ///
    /// `block` has the address and size of a live block from this source, and `request` has the
    /// alignment it was granted with. On success only the returned block is live.
    unsafe fn resize(
        &self,
        block: Block<Self::Space>,
        request: Request,
    ) -> Result<Block<Self::Space>, AllocError> {
        let _ = (block, request);
        Err(AllocError::Unsupported)
    }

    /// Gives cached memory back to the backend, and returns how many bytes reached it.
    fn trim(&self) -> usize {
        0
    }

    /// What this source and those inside it hold. Takes no lock.
    fn usage(&self) -> Usage {
        Usage::default()
    }

    /// Access to address ranges whose pages are committed and purged, if the source has them.
    /// The answer never changes.
    fn paging(&self) -> Option<&dyn Paging<Self::Space>> {
        None
    }

    /// Asks for leave to keep `bytes` more of a layer's own records in host memory.
    ///
    /// A layer forwards this to its inner source, so that a limit can count metadata.
    fn charge_records(&self, bytes: usize) -> Result<(), AllocError> {
        let _ = bytes;
        Ok(())
    }

    /// Undoes [`charge_records`](Self::charge_records).
    fn refund_records(&self, bytes: usize) {
        let _ = bytes;
    }
}

/// A source that needs exclusive access. The `Locked` layer makes a [`Source`] of it.
///
/// # Safety
///
/// The same as for [`Source`]. The granted size is the request rounded up to the quantum.
pub unsafe trait SourceMut {
    /// The memory space of the addresses.
    type Space;

    /// See [`Source::quantum`].
    fn quantum(&self) -> usize;

    /// See [`Source::allocate`].
    fn allocate(&mut self, request: Request) -> Result<Block<Self::Space>, AllocError>;

    /// See [`Source::release`].
    ///
    /// # Safety
    ///
    /// `block` has the address and size of a live block from this source, and is not used again.
    unsafe fn release(&mut self, block: Block<Self::Space>);
}

// SAFETY: every call goes unchanged to the source behind the reference.
unsafe impl<S: Source + ?Sized> Source for &S {
    type Space = S::Space;

    fn quantum(&self) -> usize {
        S::quantum(self)
    }

    fn granted_size(&self, size: usize) -> Option<usize> {
        S::granted_size(self, size)
    }

    fn allocate(&self, request: Request) -> Result<Block<S::Space>, AllocError> {
        S::allocate(self, request)
    }

    unsafe fn release(&self, block: Block<S::Space>) {
        // SAFETY: the caller's promise about `block` holds for the same source.
        unsafe { S::release(self, block) }
    }

    unsafe fn resize(
        &self,
        block: Block<S::Space>,
        request: Request,
    ) -> Result<Block<S::Space>, AllocError> {
        // SAFETY: the caller's promise about `block` holds for the same source.
        unsafe { S::resize(self, block, request) }
    }

    fn trim(&self) -> usize {
        S::trim(self)
    }

    fn usage(&self) -> Usage {
        S::usage(self)
    }

    fn paging(&self) -> Option<&dyn Paging<S::Space>> {
        S::paging(self)
    }

    fn charge_records(&self, bytes: usize) -> Result<(), AllocError> {
        S::charge_records(self, bytes)
    }

    fn refund_records(&self, bytes: usize) {
        S::refund_records(self, bytes);
    }
}
