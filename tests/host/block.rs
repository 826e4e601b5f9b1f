//! A block straight from the heap, which the optimiser cannot leave out.

use crate::HEAP;
use std::alloc::{GlobalAlloc, Layout};
use std::ops::Range;
use std::ptr::NonNull;
use std::slice;

/// Frees itself when dropped.
pub struct Block {
    start: NonNull<u8>,
    layout: Layout,
    /// The value of every byte, if that is known.
    contents: Option<u8>,
}

// SAFETY: a block is owned memory, which any thread may free.
unsafe impl Send for Block {}

impl Block {
    /// `None` if the heap refuses.
    pub fn try_new(size: usize, align: usize) -> Option<Self> {
        let layout = layout(size, align);
        // SAFETY: the size is not zero.
        Self::adopt(unsafe { HEAP.alloc(layout) }, layout, None)
    }

    /// A block with every byte written.
    pub fn filled(size: usize) -> Self {
        let mut block =
            Self::try_new(size, 8).unwrap_or_else(|| panic!("{size} bytes were refused"));
        block.fill(size as u8 | 1);
        block
    }

    /// Written blocks that add up to `total` bytes.
    pub fn many(size: usize, total: usize) -> Vec<Self> {
        (0..total / size).map(|_| Self::filled(size)).collect()
    }

    /// Adds written blocks until one is refused. `blocks` has room for them.
    pub fn exhaust(size: usize, blocks: &mut Vec<Self>) {
        while let Some(mut block) = Self::try_new(size, 8) {
            assert!(blocks.len() < blocks.capacity(), "nothing was refused");
            block.fill(7);
            blocks.push(block);
        }
    }

    pub fn try_zeroed(size: usize, align: usize) -> Option<Self> {
        let layout = layout(size, align);
        // SAFETY: the size is not zero.
        Self::adopt(unsafe { HEAP.alloc_zeroed(layout) }, layout, Some(0))
    }

    fn adopt(start: *mut u8, layout: Layout, contents: Option<u8>) -> Option<Self> {
        assert!(start.addr().is_multiple_of(layout.align()), "{start:?} for {layout:?}");
        Some(Self { start: NonNull::new(start)?, layout, contents })
    }

    pub fn layout(&self) -> Layout {
        self.layout
    }

    pub fn span(&self) -> Range<usize> {
        self.start.addr().get()..self.start.addr().get() + self.layout.size()
    }

    pub fn fill(&mut self, byte: u8) {
        // SAFETY: the block is ours, and has that size.
        unsafe { self.start.write_bytes(byte, self.layout.size()) };
        self.contents = Some(byte);
    }

    /// Asserts that the block still has what it was filled with.
    pub fn check(&self) {
        self.check_first(self.layout.size());
    }

    fn check_first(&self, count: usize) {
        let Some(byte) = self.contents else { return };
        // SAFETY: callers stay within the part of the block that was written.
        let bytes = unsafe { slice::from_raw_parts(self.start.as_ptr(), count) };
        // One `memcmp`, which is fast in a debug build too.
        let is_intact = bytes[0] == byte && bytes[1..] == bytes[..count - 1];
        assert!(is_intact, "{:?} for {:?} is not all {byte}", self.start, self.layout);
    }

    /// Reallocates, and asserts that the contents came along. `false` if the heap refuses.
    pub fn try_resize(&mut self, size: usize) -> bool {
        let (old, new) = (self.layout, layout(size, self.layout.align()));
        // SAFETY: the block is live with the old layout, and the new one is valid.
        let Some(start) = NonNull::new(unsafe { HEAP.realloc(self.start.as_ptr(), old, size) })
        else {
            self.check();
            return false;
        };
        (self.start, self.layout) = (start, new);
        assert!(start.addr().get().is_multiple_of(new.align()), "{start:?} for {new:?}");
        self.check_first(size.min(old.size()));
        self.contents = self.contents.filter(|_| size <= old.size());
        true
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: the block is live with this layout, and is not used again.
        unsafe { HEAP.dealloc(self.start.as_ptr(), self.layout) };
    }
}

fn layout(size: usize, align: usize) -> Layout {
    assert_ne!(size, 0);
    Layout::from_size_align(size, align).unwrap()
}
