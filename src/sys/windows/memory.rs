//! Reserving, committing and purging pages.

use super::api::{self, MEM_COMMIT, MEM_DECOMMIT, MEM_RELEASE, MEM_RESERVE, PAGE_READWRITE};
use super::keeping_error;
use crate::sys::require_whole_pages;
use core::mem::MaybeUninit;
use core::ptr::{self, NonNull};

pub(crate) use crate::sys::plain_pages::*;
pub(crate) use purge as purge_even_if_locked;

/// Every reservation is aligned to this.
const GRANULARITY: usize = 64 << 10;

/// The same on x86-64 and on Arm.
pub(crate) fn page_size() -> usize {
    4 << 10
}

fn map(size: usize, kind: u32) -> Option<NonNull<u8>> {
    // SAFETY: with no address given, a new reservation replaces nothing.
    NonNull::new(keeping_error(|| unsafe {
        api::VirtualAlloc(ptr::null_mut(), size, kind, PAGE_READWRITE)
    }))
}

/// Zeroed, usable pages for the allocator's own records.
pub(crate) fn map_records(size: usize) -> Option<NonNull<u8>> {
    map(size, MEM_RESERVE | MEM_COMMIT)
}

/// Address space at a multiple of `align`. A reservation cannot be cut, so its padding stays.
pub(crate) fn reserve(size: usize, align: usize) -> Option<NonNull<u8>> {
    let padded = map(size.checked_add(align.saturating_sub(GRANULARITY))?, MEM_RESERVE)?;
    // SAFETY: the padding covers the way to the next multiple.
    Some(unsafe { padded.add(padded.addr().get().wrapping_neg() & (align - 1)) })
}

/// # Safety
///
/// The range is all that one call of this module returned, and is not used again.
pub(crate) unsafe fn unmap(start: NonNull<u8>, size: usize) {
    require_whole_pages(start, size);
    let mut region = MaybeUninit::<api::Region>::uninit();
    // SAFETY: a query that succeeds fills `region`, and the caller gives its reservation up.
    keeping_error(|| unsafe {
        if api::VirtualQuery(start.as_ptr(), region.as_mut_ptr(), size_of::<api::Region>()) != 0 {
            api::VirtualFree(region.assume_init().reservation.cast(), 0, MEM_RELEASE);
        }
    });
}

/// Makes reserved pages usable.
///
/// # Safety
///
/// The range is whole pages of one reservation.
pub(crate) unsafe fn commit(start: NonNull<u8>, size: usize) -> bool {
    require_whole_pages(start, size);
    // SAFETY: the pages are the caller's.
    let commit = || unsafe { api::VirtualAlloc(start.as_ptr(), size, MEM_COMMIT, PAGE_READWRITE) };
    !keeping_error(commit).is_null()
}

/// Frees pages, which read as zero once they are committed again.
///
/// # Safety
///
/// The range is whole pages of one reservation, whose contents nobody needs.
pub(crate) unsafe fn purge(start: NonNull<u8>, size: usize) -> bool {
    require_whole_pages(start, size);
    // SAFETY: the caller gives up the contents.
    keeping_error(|| unsafe { api::VirtualFree(start.as_ptr(), size, MEM_DECOMMIT) }) != 0
}

/// Always declines: the commit after a purge could fail, and leave the pages unusable.
///
/// # Safety
///
/// Nothing is asked.
pub(crate) unsafe fn zero_pages(_start: NonNull<u8>, _size: usize) -> bool {
    false
}

pub(crate) fn address_space_cap() -> usize {
    usize::MAX
}

/// The most that a mapping which the OS has just refused could ever be.
pub(crate) fn largest_possible_mapping() -> usize {
    super::process::memory_status().map_or(usize::MAX, |status| status.commit_limit as usize)
}
