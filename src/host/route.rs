//! Chooses who serves a watched call: the heap, or the system allocator.

use super::geometry::{CLASSES, class_for};
use super::{Call, HEAP, bypass, pooled};
use crate::source::Source;
use crate::{settings, sys};

/// The same for the whole life of the process. The caller has run `process::start`.
#[inline]
pub(super) fn is_bypassed() -> bool {
    !sys::HAS_PAGES || settings::get().bypass
}

/// The bytes that a block of this layout counts for, or `None` on overflow.
pub(super) fn granted_size(size: usize, align: usize) -> Option<usize> {
    match class_for(size, align) {
        _ if is_bypassed() => Some(size),
        Some(class) => Some(CLASSES[class].size as usize),
        None => HEAP.retry().granted_size(size),
    }
}

#[inline]
pub(super) fn allocate(size: usize, align: usize, call: Call) -> *mut u8 {
    match is_bypassed() {
        true => bypass::allocate(size, align, call),
        false => pooled::allocate(size, align, call),
    }
}

/// # Safety
///
/// `block` is live, has this size and alignment, and is not used again.
#[inline]
pub(super) unsafe fn release(block: *mut u8, size: usize, align: usize) {
    // SAFETY: the block goes back where it came from, since the choice never changes.
    unsafe {
        match is_bypassed() {
            true => bypass::release(block, size, align),
            false => pooled::release(block, size, align),
        }
    }
}

/// # Safety
///
/// `block` is live and has this size and alignment. Unless the result is null, it is not used
/// again.
#[inline]
pub(super) unsafe fn reallocate(
    block: *mut u8,
    size: usize,
    align: usize,
    new_size: usize,
) -> *mut u8 {
    // SAFETY: as in `release`.
    unsafe {
        match is_bypassed() {
            true => bypass::reallocate(block, size, align, new_size),
            false => pooled::reallocate(block, size, align, new_size),
        }
    }
}
