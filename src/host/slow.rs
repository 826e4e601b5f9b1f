//! Every call that the fast path does not finish.
//!
//! These are `extern "C"` so that a panic, which would be a bug here, aborts rather than unwinds
//! out of the allocator.

use super::pooled as route;
use super::watch;

#[inline(never)]
pub(super) extern "C" fn allocate(size: usize, align: usize) -> *mut u8 {
    if watch::is_on() {
        return watch::allocate(size, align, route::allocate);
    }
    route::allocate(size, align)
}

#[inline(never)]
pub(super) extern "C" fn allocate_zeroed(size: usize, align: usize) -> *mut u8 {
    if watch::is_on() {
        return watch::allocate(size, align, route::allocate_zeroed);
    }
    route::allocate_zeroed(size, align)
}

/// # Safety
///
/// `block` is live, has this size and alignment, and is not used again.
#[inline(never)]
pub(super) unsafe extern "C" fn release(block: *mut u8, size: usize, align: usize) {
    // SAFETY: as the caller promises.
    unsafe {
        if watch::is_on() {
            return watch::release(block, size, align, route::release);
        }
        route::release(block, size, align);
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
    // SAFETY: as the caller promises.
    unsafe {
        if watch::is_on() {
            return watch::reallocate(block, size, align, new_size, route::reallocate);
        }
        route::reallocate(block, size, align, new_size)
    }
}
