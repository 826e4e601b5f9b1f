//! Mapping pages.
//!
//! Every mapping starts with huge pages off, whatever the system's default. They are switched on
//! only where the caller has charged the whole huge page.

use super::keeping_errno;
use crate::sys::require_whole_pages;
use core::num::NonZeroUsize;
use core::ptr::{self, NonNull};
use once_cell::race::OnceNonZeroUsize;

pub(crate) use super::kernel::{
    collapse, has_huge_pages, purge, remap, resident_pages, set_huge_pages,
};

pub(crate) fn page_size() -> usize {
    static SIZE: OnceNonZeroUsize = OnceNonZeroUsize::new();
    const LARGEST: NonZeroUsize = NonZeroUsize::new(64 << 10).unwrap();
    let read = || {
        // SAFETY: `sysconf` has no preconditions.
        let size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) };
        usize::try_from(size).ok().and_then(NonZeroUsize::new).unwrap_or(LARGEST)
    };
    SIZE.get_or_init(read).get()
}

/// Zeroed, usable pages for the allocator's own records.
pub(crate) fn map_records(size: usize) -> Option<NonNull<u8>> {
    reserve(size, page_size())
}

/// Address space at a multiple of `align`, which is at least a page.
pub(crate) fn reserve(size: usize, align: usize) -> Option<NonNull<u8>> {
    let start = map_aligned(size, align)?;
    // SAFETY: the range was just mapped.
    unsafe { set_huge_pages(start, size, false) };
    Some(start)
}

pub(super) fn map_aligned(size: usize, align: usize) -> Option<NonNull<u8>> {
    let mut hint = 0;
    // Mappings grow downwards, so the aligned address below a miss is usually free. Trying it
    // needs no spare address space, which matters under `ulimit -v`.
    for _ in 0..2 {
        let start = map_near(hint, size)?;
        if start.addr().get().is_multiple_of(align) {
            return Some(start);
        }
        hint = start.addr().get() & !(align - 1);
        // SAFETY: the range was just mapped, and nobody has seen it.
        unsafe { unmap(start, size) };
    }
    let padded = map_near(0, size.checked_add(align)?)?;
    let before = padded.addr().get().wrapping_neg() & (align - 1);
    // SAFETY: `before < align`, so both cuts lie in the mapping and outside the part returned.
    unsafe {
        if before != 0 {
            unmap(padded, before);
        }
        unmap(padded.add(before + size), align - before);
        Some(padded.add(before))
    }
}

fn map_near(hint: usize, size: usize) -> Option<NonNull<u8>> {
    // No MAP_NORESERVE: the kernel's overcommit check is what refuses absurd sizes.
    let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
    // SAFETY: without MAP_FIXED a new mapping replaces nothing.
    let map =
        || unsafe { libc::mmap(ptr::without_provenance_mut(hint), size, access, kind, -1, 0) };
    let start = keeping_errno(map);
    if start == libc::MAP_FAILED { None } else { NonNull::new(start.cast()) }
}

/// # Safety
///
/// The range is whole pages that this module mapped, and is not used again.
pub(crate) unsafe fn unmap(start: NonNull<u8>, size: usize) {
    require_whole_pages(start, size);
    // SAFETY: the caller gives the range up.
    if keeping_errno(|| unsafe { libc::munmap(start.as_ptr().cast(), size) }) != 0 {
        // Unmapping fails where it would split a mapping past the kernel's count. The memory can
        // still go back.
        // SAFETY: the range is still mapped, and unused.
        unsafe { purge(start, size) };
    }
}

/// Makes reserved pages usable. The kernel backs them at first touch, so there is nothing to do.
///
/// # Safety
///
/// The range is whole pages of one reservation.
pub(crate) unsafe fn commit(_start: NonNull<u8>, _size: usize) -> bool {
    true
}

/// Makes committed pages read as zero without touching them. They stay usable, even on `false`.
///
/// # Safety
///
/// As for [`purge`].
pub(crate) unsafe fn zero_pages(start: NonNull<u8>, size: usize) -> bool {
    // SAFETY: the caller gives up the contents.
    unsafe { purge(start, size) }
}

/// The cap that `ulimit` puts on the sum of our mappings, or `usize::MAX`.
pub(crate) fn address_space_cap() -> usize {
    let cap_of = |resource| {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        // SAFETY: the kernel writes one `rlimit`, and leaves it alone on failure.
        keeping_errno(|| unsafe { libc::getrlimit(resource, &mut limit) });
        // Apple's infinity is not the largest number.
        let cap = Some(limit.rlim_cur).filter(|&cap| cap != libc::RLIM_INFINITY);
        cap.and_then(|cap| usize::try_from(cap).ok()).unwrap_or(usize::MAX)
    };
    cap_of(libc::RLIMIT_AS).min(cap_of(libc::RLIMIT_DATA))
}

/// The most that a mapping which the OS has just refused could ever be.
pub(crate) fn largest_possible_mapping() -> usize {
    let machine = super::kernel::memory_and_swap().map_or(usize::MAX, |(ram, swap)| ram + swap);
    machine.min(address_space_cap())
}
