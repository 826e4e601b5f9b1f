//! A record of every block, which can be switched on and off while blocks are live.

mod books;
mod tracker;

pub use books::{TrackedBlock, TrackedTotals};
pub use tracker::Tracker;

use crate::source::{AllocError, Block, Request, Source, Usage};
use crate::sys::sync::const_fn;

/// Tells a [`Tracker`] of each block that passes. It goes on top, where sizes are the caller's.
pub struct Tracking<S> {
    inner: S,
    tracker: Tracker,
}

impl<S> Tracking<S> {
    const_fn! {
        /// Wraps `inner`, with the tracker off.
        pub fn new(inner: S) -> Self {
            Self { inner, tracker: Tracker::new(|_| ()) }
        }
    }

    /// The source inside.
    pub const fn inner(&self) -> &S {
        &self.inner
    }

    /// The switch, and what has been recorded.
    pub const fn tracker(&self) -> &Tracker {
        &self.tracker
    }
}

// SAFETY: blocks come from the inner source and go back to it unchanged.
unsafe impl<S: Source> Source for Tracking<S> {
    type Space = S::Space;

    fn quantum(&self) -> usize {
        self.inner.quantum()
    }

    fn granted_size(&self, size: usize) -> Option<usize> {
        self.inner.granted_size(size)
    }

    fn allocate(&self, request: Request) -> Result<Block<S::Space>, AllocError> {
        let block = self.inner.allocate(request)?;
        self.tracker.note_grant(block.addr.get(), request.size(), block.size);
        Ok(block)
    }

    unsafe fn release(&self, block: Block<S::Space>) {
        self.tracker.note_release(block.addr.get());
        // SAFETY: every live block of this source is one of the inner source.
        unsafe { self.inner.release(block) };
    }

    unsafe fn resize(
        &self,
        block: Block<S::Space>,
        request: Request,
    ) -> Result<Block<S::Space>, AllocError> {
        let resize = self.tracker.begin_resize(block.addr.get());
        // SAFETY: every live block of this source is one of the inner source.
        let result = unsafe { self.inner.resize(block, request) };
        resize.finish(result.ok().map(|block| (block.addr.get(), request.size(), block.size)));
        result
    }

    fn trim(&self) -> usize {
        self.inner.trim()
    }

    fn usage(&self) -> Usage {
        self.inner.usage()
    }

    fn charge_records(&self, bytes: usize) -> Result<(), AllocError> {
        self.inner.charge_records(bytes)
    }

    fn refund_records(&self, bytes: usize) {
        self.inner.refund_records(bytes);
    }
}
