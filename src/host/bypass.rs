//! The four calls, served by the system allocator under the heap's own limit, retry and counters.
//!
//! A block counts for its requested size, since the system allocator does not say what it adds.
//! No thread gets a cache, so the fast path stays closed.

use super::os_pages::refusal as os_refusal;
use super::{Call, HEAP, history, refusal};
use core::ptr::{self, NonNull};
use std::alloc::{GlobalAlloc, Layout, System};

/// Runs `obtain`, which replaces a block of `old` bytes with one of `size`, with every retry.
fn serve(old: usize, size: usize, obtain: impl Fn() -> *mut u8) -> *mut u8 {
    let from_system = || NonNull::new(obtain()).ok_or_else(|| os_refusal(size));
    let attempt = || match size.saturating_sub(old) {
        0 => from_system(),
        growth => HEAP.limited().charged(growth, from_system),
    };
    match HEAP.retry().persist(size, attempt, || ()) {
        Ok(block) => {
            count(old, size);
            block.as_ptr()
        }
        Err(refused) => {
            refusal::handle(size, refused);
            ptr::null_mut()
        }
    }
}

fn count(freed: usize, granted: usize) {
    HEAP.count_directly(None, freed, granted);
    if freed > granted {
        HEAP.limited().refund(freed - granted);
        HEAP.retry().wake_waiters();
    }
    history::note_if_moved(HEAP.limited().held(), 0);
}

pub(super) fn allocate(size: usize, align: usize, call: Call) -> *mut u8 {
    let Ok(layout) = Layout::from_size_align(size.max(1), align) else { return ptr::null_mut() };
    // SAFETY: the size is not zero.
    serve(0, size, || unsafe {
        match call {
            Call::Plain => System.alloc(layout),
            Call::Zeroed => System.alloc_zeroed(layout),
        }
    })
}

/// # Safety
///
/// `block` is a live one from this module, has this size and alignment, and is not used again.
pub(super) unsafe fn release(block: *mut u8, size: usize, align: usize) {
    // SAFETY: the system allocator granted it with this layout.
    unsafe { System.dealloc(block, Layout::from_size_align_unchecked(size.max(1), align)) };
    count(size, 0);
}

/// # Safety
///
/// `block` is a live one from this module, and has this size and alignment. The new size is valid
/// for a layout. Unless the result is null, the block is not used again.
pub(super) unsafe fn reallocate(
    block: *mut u8,
    size: usize,
    align: usize,
    new_size: usize,
) -> *mut u8 {
    // SAFETY: as the caller promises. A try that fails leaves the block as it was.
    serve(size, new_size, || unsafe {
        System.realloc(block, Layout::from_size_align_unchecked(size.max(1), align), new_size)
    })
}
