//! Every call that the fast path does not finish.
//!
//! These are `extern "C"` so that a panic, which would be a bug here, aborts rather than unwinds
//! out of the allocator.

use super::{Call, pooled, watch};
use crate::sys;

#[inline(never)]
pub(super) extern "C" fn allocate(size: usize, align: usize) -> *mut u8 {
    match watch::is_on() {
        true => watch::allocate(size, align, Call::Plain),
        false => watch::sampled(pooled::allocate(size, align, Call::Plain), size, align),
    }
}

#[inline(never)]
pub(super) extern "C" fn allocate_zeroed(size: usize, align: usize) -> *mut u8 {
    match watch::is_on() {
        true => watch::allocate(size, align, Call::Zeroed),
        false => watch::sampled(pooled::allocate(size, align, Call::Zeroed), size, align),
    }
}

/// # Safety
///
/// `block` is live, has this size and alignment, and is not used again.
#[inline(never)]
pub(super) unsafe extern "C" fn release(block: *mut u8, size: usize, align: usize) {
    if sys::has_killed_other_threads() {
        return;
    }
    // SAFETY: as the caller promises. A block that is not the heap's is always watched.
    unsafe {
        match watch::is_on() || watch::is_marked(block) {
            true => watch::release(block, size, align),
            false => pooled::release(block, size, align),
        }
    }
}

/// # Safety
///
/// `block` is live and has this size and alignment. Unless the result is null, it is not used
/// again.
#[inline(never)]
pub(super) unsafe extern "C" fn reallocate(
    block: *mut u8,
    size: usize,
    align: usize,
    new_size: usize,
) -> *mut u8 {
    // SAFETY: as in `release`.
    unsafe {
        match watch::is_on() || watch::is_marked(block) {
            true => watch::reallocate(block, size, align, new_size),
            false => {
                watch::sampled(pooled::reallocate(block, size, align, new_size), new_size, align)
            }
        }
    }
}
