//! A lock as a layer: it makes a source that needs `&mut self` shareable.

use crate::source::{AllocError, Block, Request, Source, SourceMut};
use crate::sys::Locked;

// SAFETY: every call goes unchanged to the inner source, whose contract is the same.
unsafe impl<S: SourceMut> Source for Locked<S> {
    type Space = S::Space;

    fn quantum(&self) -> usize {
        self.lock().quantum()
    }

    fn allocate(&self, request: Request) -> Result<Block<S::Space>, AllocError> {
        self.lock().allocate(request)
    }

    unsafe fn release(&self, block: Block<S::Space>) {
        // SAFETY: every live block of this source is one of the inner source.
        unsafe { self.lock().release(block) }
    }
}
