//! The answers of a system that has no huge pages on request and cannot move a mapping.

use core::ptr::NonNull;

pub(crate) fn has_huge_pages() -> bool {
    false
}

/// # Safety
///
/// Nothing is asked. It has the signature of Linux's.
pub(crate) unsafe fn set_huge_pages(_start: NonNull<u8>, _size: usize, _wanted: bool) {}

/// # Safety
///
/// Nothing is asked. It has the signature of Linux's.
pub(crate) unsafe fn remap(_: NonNull<u8>, _: usize, _: usize, _: usize) -> Option<NonNull<u8>> {
    None
}

/// # Safety
///
/// Nothing is asked. It has the signature of Linux's.
pub(crate) unsafe fn collapse(_start: NonNull<u8>, _size: usize) {}

/// # Safety
///
/// Nothing is asked. It has the signature of Linux's.
pub(crate) unsafe fn split_huge_page(_page: NonNull<u8>) {}

/// Only the choice of huge pages needs to know.
pub(crate) fn resident_pages(_start: usize, _size: usize) -> Option<(usize, usize)> {
    None
}
