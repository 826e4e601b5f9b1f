//! The profiler's own memory, which comes from the system allocator.
//!
//! Reading debug information takes tens of megabytes, and is needed most when the heap is full. So
//! it stays outside the limit, the stats and the profile. Each such block is marked, so that any
//! thread can free it later.

use super::calls::{Calls, Contents};
use super::from_system::at_least_one_byte;
use crate::accounts::samples::{self, Marked};
use crate::host::switch;
use core::cell::Cell;
use core::ptr;
use std::alloc::{GlobalAlloc, Layout, System};

std::thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

#[inline]
fn is_on() -> bool {
    DEPTH.get() != 0
}

/// Runs `work` with this thread's allocations as scratch.
pub(crate) fn with<R>(work: impl FnOnce() -> R) -> R {
    struct Leave;
    impl Drop for Leave {
        fn drop(&mut self) {
            DEPTH.set(DEPTH.get() - 1);
        }
    }
    switch::watching_this_thread(|| {
        DEPTH.set(DEPTH.get() + 1);
        let _leave = Leave;
        work()
    })
}

fn is_scratch(block: *mut u8) -> bool {
    samples::is_marked(block.addr()) && matches!(samples::get(block.addr()), Some(Marked::Scratch))
}

pub(crate) struct Scratch<C>(C);

// SAFETY: a block is either the system allocator's and marked so, or goes to `C` unchanged.
unsafe impl<C: Calls> Calls for Scratch<C> {
    fn allocate(layout: Layout, contents: Contents) -> *mut u8 {
        if !is_on() {
            return C::allocate(layout, contents);
        }
        // SAFETY: the size is not zero.
        let block = unsafe { System.alloc_zeroed(at_least_one_byte(layout)) };
        if !block.is_null() && !samples::put(block.expose_provenance(), Marked::Scratch) {
            // SAFETY: the block is new, and nobody has seen it.
            unsafe { System.dealloc(block, at_least_one_byte(layout)) };
            return ptr::null_mut();
        }
        block
    }

    unsafe fn release(block: *mut u8, layout: Layout) {
        if is_scratch(block) {
            samples::take(block.addr());
            // SAFETY: the mark says that the system allocator granted it, with this layout.
            unsafe { System.dealloc(block, at_least_one_byte(layout)) }
        } else {
            // SAFETY: as the caller promises.
            unsafe { C::release(block, layout) }
        }
    }

    unsafe fn resize(block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        let resize = if is_on() || is_scratch(block) { Self::resize_by_copy } else { C::resize };
        // SAFETY: as the caller promises.
        unsafe { resize(block, layout, new_size) }
    }
}
