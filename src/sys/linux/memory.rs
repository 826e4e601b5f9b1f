//! Mapping, purging and moving pages.
//!
//! Every mapping starts with huge pages off, whatever the system's default. They are switched on
//! only where the caller has charged the whole huge page.

use super::files::File;
use super::keeping_errno;
use core::ffi::c_int;
use core::num::NonZeroUsize;
use core::ptr::{self, NonNull};
use once_cell::race::{OnceBool, OnceNonZeroUsize};

/// The only huge page size that is used. Larger ones, as with 16 and 64 KiB pages, waste too much.
pub(crate) const HUGE_PAGE: usize = 2 << 20;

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

/// Whether the kernel gives pages of `HUGE_PAGE` bytes when asked.
pub(crate) fn has_huge_pages() -> bool {
    static AVAILABLE: OnceBool = OnceBool::new();
    AVAILABLE.get_or_init(|| {
        let mut text = [0; 64];
        let len = File::open(c"/sys/kernel/mm/transparent_hugepage/enabled")
            .and_then(|mut file| file.read(&mut text));
        // A sandbox may hide the file. Advice that the kernel ignores does no harm.
        let refused = len.is_some_and(|len| text[..len].windows(7).any(|word| word == b"[never]"));
        page_size() == 4096 && !refused
    })
}

/// Zeroed, usable pages for the allocator's own records.
pub(crate) fn map_records(size: usize) -> Option<NonNull<u8>> {
    let start = map_near(0, size)?;
    // SAFETY: the range was just mapped.
    unsafe { advise(start, size, libc::MADV_NOHUGEPAGE) };
    Some(start)
}

/// Address space at a multiple of `align`, which is at least a page.
pub(crate) fn reserve(size: usize, align: usize) -> Option<NonNull<u8>> {
    let start = map_aligned(size, align)?;
    // SAFETY: the range was just mapped.
    unsafe { advise(start, size, libc::MADV_NOHUGEPAGE) };
    Some(start)
}

fn map_aligned(size: usize, align: usize) -> Option<NonNull<u8>> {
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
    // SAFETY: the caller gives the range up.
    if keeping_errno(|| unsafe { libc::munmap(start.as_ptr().cast(), size) }) != 0 {
        // Unmapping fails where it would split a mapping past the kernel's count. The memory can
        // still go back.
        // SAFETY: the range is still mapped, and unused.
        unsafe { purge(start, size) };
    }
}

/// Makes reserved pages usable. Linux backs them at first touch, so there is nothing to do.
///
/// # Safety
///
/// The range is whole pages of one reservation.
pub(crate) unsafe fn commit(_start: NonNull<u8>, _size: usize) -> bool {
    true
}

/// Frees pages, which then read as zero. Fails, perhaps part-way, on locked pages.
///
/// # Safety
///
/// The range is whole mapped pages whose contents nobody needs.
pub(crate) unsafe fn purge(start: NonNull<u8>, size: usize) -> bool {
    // SAFETY: the caller gives up the contents.
    unsafe { advise(start, size, libc::MADV_DONTNEED) }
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

/// Switches huge pages on or off for later faults in a range. Contents do not change.
///
/// # Safety
///
/// The range is whole pages of one reservation.
pub(crate) unsafe fn set_huge_pages(start: NonNull<u8>, size: usize, wanted: bool) {
    let advice = if wanted { libc::MADV_HUGEPAGE } else { libc::MADV_NOHUGEPAGE };
    // SAFETY: the range is ours, and this advice keeps its contents.
    unsafe { advise(start, size, advice) };
}

/// # Safety
///
/// The range is ours, and the caller accepts what `advice` does to it.
unsafe fn advise(start: NonNull<u8>, size: usize, advice: c_int) -> bool {
    // SAFETY: as the caller promises.
    keeping_errno(|| unsafe { libc::madvise(start.as_ptr().cast(), size, advice) }) == 0
}

/// Lengthens a reservation to a multiple of `align`, moving its pages if need be. Huge pages are
/// off for all of it afterwards. On `None` its place and contents are unchanged.
///
/// # Safety
///
/// The range is one whole reservation, which nothing else uses during the call.
pub(crate) unsafe fn remap(
    start: NonNull<u8>,
    size: usize,
    new_size: usize,
    align: usize,
) -> Option<NonNull<u8>> {
    // `mremap` takes only one kernel mapping, and advice that differs splits a mapping.
    // SAFETY: the range is one reservation.
    unsafe { set_huge_pages(start, size, false) };
    let old = start.as_ptr().cast();
    // SAFETY: with no flags the mapping stays, and grows only into unmapped space.
    if keeping_errno(|| unsafe { libc::mremap(old, size, new_size, 0) }) != libc::MAP_FAILED {
        return Some(start);
    }
    let target = map_aligned(new_size, align)?;
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
    // SAFETY: the move replaces only `target`, which is ours and empty.
    let moved =
        keeping_errno(|| unsafe { libc::mremap(old, size, new_size, flags, target.as_ptr()) });
    // After a failure the kernel may have unmapped `target`, and another thread may have mapped
    // the same place. So it is left alone: untouched, it costs only address space.
    (moved != libc::MAP_FAILED).then_some(target)
}

/// How many of the leading pages of a range are resident, and how many were looked at.
pub(crate) fn resident_pages(start: usize, size: usize) -> Option<(usize, usize)> {
    let mut flags = [0u8; 512];
    let page = page_size();
    let first = start.next_multiple_of(page);
    let count = ((start + size).saturating_sub(first) / page).min(flags.len());
    let place = ptr::without_provenance_mut(first);
    // SAFETY: the kernel writes `count` flags, and fails if the range is no longer mapped.
    let failed =
        keeping_errno(|| unsafe { libc::mincore(place, count * page, flags.as_mut_ptr()) });
    (failed == 0).then(|| (flags.iter().filter(|&&flag| flag & 1 != 0).count(), count))
}

/// The cap that `ulimit` puts on the sum of our mappings, or `usize::MAX`.
pub(crate) fn address_space_cap() -> usize {
    let cap_of = |resource| {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        // SAFETY: the kernel writes one `rlimit`, and leaves it alone on failure.
        keeping_errno(|| unsafe { libc::getrlimit(resource, &mut limit) });
        usize::try_from(limit.rlim_cur).unwrap_or(usize::MAX)
    };
    cap_of(libc::RLIMIT_AS).min(cap_of(libc::RLIMIT_DATA))
}

/// The most that a mapping which the OS has just refused could ever be.
pub(crate) fn largest_possible_mapping() -> usize {
    let machine = super::process::memory_and_swap().map_or(usize::MAX, |(ram, swap)| ram + swap);
    machine.min(address_space_cap())
}
