//! Blocks of any size that are linked through themselves, so that no index adds to the footprint.

use std::alloc::{Layout, alloc, dealloc, handle_alloc_error};
use std::ptr::NonNull;

/// The start of each block.
struct Header {
    next: Option<NonNull<Header>>,
    size: usize,
}

/// A stack of blocks. It alone owns those that can be reached from `top`.
#[derive(Default)]
pub struct Chain {
    top: Option<NonNull<Header>>,
    bytes: usize,
}

// SAFETY: it owns its blocks, which any thread may free.
unsafe impl Send for Chain {}

impl Chain {
    /// Blocks that add up to at least `total` bytes.
    pub fn of(total: usize, mut next_size: impl FnMut() -> usize) -> Self {
        let mut chain = Self::default();
        while chain.bytes < total {
            chain.push(next_size());
        }
        chain
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Allocates a block and writes all of it.
    pub fn push(&mut self, size: usize) {
        assert!(size >= size_of::<Header>());
        // SAFETY: the size is not zero.
        let block = NonNull::new(unsafe { alloc(layout(size)) });
        let block = block.unwrap_or_else(|| handle_alloc_error(layout(size)));
        // SAFETY: the block is new, has `size` bytes, and is large and aligned enough for a header.
        unsafe {
            block.write_bytes(1, size);
            block.cast().write(Header { next: self.top, size });
        }
        self.top = Some(block.cast());
        self.bytes += size;
    }
}

impl Drop for Chain {
    fn drop(&mut self) {
        while let Some(block) = self.top {
            // SAFETY: `push` allocated the block with this layout and wrote its header. Moving
            // `top` on leaves no other way to it.
            unsafe {
                let Header { next, size } = block.read();
                self.top = next;
                dealloc(block.as_ptr().cast(), layout(size));
            }
        }
    }
}

fn layout(size: usize) -> Layout {
    Layout::from_size_align(size, align_of::<Header>()).unwrap()
}
