//! Records from the system allocator. No address space can be reserved.

use crate::sys::require_whole_pages;
use core::ptr::NonNull;
use std::alloc::{GlobalAlloc, Layout, System};

pub(crate) use crate::sys::plain_pages::*;
pub(crate) use {
    decline as commit, decline as purge, decline as purge_even_if_locked, decline as zero_pages,
};

pub(crate) fn page_size() -> usize {
    4 << 10
}

fn layout(size: usize) -> Option<Layout> {
    Layout::from_size_align(size, page_size()).ok().filter(|_| size != 0)
}

/// Zeroed, usable pages for the allocator's own records.
pub(crate) fn map_records(size: usize) -> Option<NonNull<u8>> {
    map_usable(size, page_size())
}

/// Zeroed, usable pages. No alignment beyond a page can be had.
pub(crate) fn map_usable(size: usize, align: usize) -> Option<NonNull<u8>> {
    let layout = layout(size).filter(|layout| layout.align() >= align)?;
    // SAFETY: the size is not zero.
    NonNull::new(unsafe { System.alloc_zeroed(layout) })
}

/// # Safety
///
/// The range is what `map_usable` returned, and is not used again.
pub(crate) unsafe fn unmap(start: NonNull<u8>, size: usize) {
    require_whole_pages(start, size);
    // SAFETY: `map_usable` used the same layout.
    layout(size).inspect(|&layout| unsafe { System.dealloc(start.as_ptr(), layout) });
}

pub(crate) fn reserve(_size: usize, _align: usize) -> Option<NonNull<u8>> {
    None
}

/// # Safety
///
/// Nothing is asked. It has the signature of the calls that work on a reservation.
pub(crate) unsafe fn decline(_start: NonNull<u8>, _size: usize) -> bool {
    false
}

pub(crate) fn address_space_cap() -> usize {
    usize::MAX
}

pub(crate) fn largest_possible_mapping() -> usize {
    isize::MAX as usize
}
