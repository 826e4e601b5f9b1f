//! The profiler's own memory, which comes from the system allocator.
//!
//! Reading debug information takes tens of megabytes, and is needed most when the heap is full. So
//! it stays outside the limit, the stats and the profile. Each such block is marked, so that any
//! thread can free it later.

use super::samples::{self, Marked};
use crate::host::watch;
use core::cell::Cell;
use core::ptr;
use std::alloc::{GlobalAlloc, Layout, System};

std::thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

#[inline]
pub(crate) fn is_on() -> bool {
    DEPTH.get() != 0
}

/// Runs `work` with this thread's allocations as scratch.
pub(crate) fn with<R>(work: impl FnOnce() -> R) -> R {
    struct Leave;
    impl Drop for Leave {
        fn drop(&mut self) {
            DEPTH.set(DEPTH.get() - 1);
            watch::watch_this_thread(false);
        }
    }
    watch::watch_this_thread(true);
    DEPTH.set(DEPTH.get() + 1);
    let _leave = Leave;
    work()
}

/// A zeroed block.
pub(crate) fn allocate(size: usize, align: usize) -> *mut u8 {
    let Ok(layout) = Layout::from_size_align(size.max(1), align) else { return ptr::null_mut() };
    // SAFETY: the size is not zero.
    let block = unsafe { System.alloc_zeroed(layout) };
    let marked = Marked::Scratch;
    if !block.is_null() && !samples::put(block.expose_provenance(), marked) {
        // SAFETY: the block is new, and nobody has seen it.
        unsafe { System.dealloc(block, layout) };
        return ptr::null_mut();
    }
    block
}

/// # Safety
///
/// `block` is from `allocate`, has this size and alignment, and is not used again.
pub(crate) unsafe fn release(block: *mut u8, size: usize, align: usize) {
    // SAFETY: the system allocator granted it with this layout.
    unsafe { System.dealloc(block, Layout::from_size_align_unchecked(size.max(1), align)) };
}
