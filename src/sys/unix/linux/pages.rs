//! Purging, huge pages and remapping.

use crate::sys::os::files::File;
use crate::sys::os::memory::{advise_linux, map_aligned, page_size, unmap};
use crate::sys::os::{errno, keeping_errno};
use crate::sys::require_whole_pages;
use core::ffi::c_int;
use core::ptr::{self, NonNull};
use once_cell::race::OnceBool;

/// Whether the kernel gives pages of 2 MiB when asked.
pub(crate) fn has_huge_pages() -> bool {
    static AVAILABLE: OnceBool = OnceBool::new();
    AVAILABLE.get_or_init(|| {
        let mut text = [0; 64];
        let len = File::open(c"/sys/kernel/mm/transparent_hugepage/enabled")
            .ok()
            .and_then(|mut file| file.read(&mut text));
        // A sandbox may hide the file. Advice that the kernel ignores does no harm.
        let refused = len.is_some_and(|len| text[..len].windows(7).any(|word| word == b"[never]"));
        page_size() == 4096 && !refused
    })
}

/// Frees pages, which then read as zero. Fails, perhaps part-way, on locked pages.
///
/// # Safety
///
/// The range is whole mapped pages whose contents nobody needs.
pub(crate) unsafe fn purge(start: NonNull<u8>, size: usize) -> bool {
    // SAFETY: the caller gives up the contents.
    unsafe { advise_linux(start, size, libc::MADV_DONTNEED) }
}

/// Switches huge pages on or off for later faults in a range. Contents do not change.
///
/// # Safety
///
/// The range is whole pages of one reservation.
pub(crate) unsafe fn set_huge_pages(start: NonNull<u8>, size: usize, wanted: bool) {
    let advice = if wanted { libc::MADV_HUGEPAGE } else { libc::MADV_NOHUGEPAGE };
    // SAFETY: the range is ours, and this advice keeps its contents.
    unsafe { advise_linux(start, size, advice) };
}

/// Moves a range that has small pages into huge ones, from Linux 6.1 on. Contents do not change.
///
/// # Safety
///
/// The range is whole huge pages of one reservation.
pub(crate) unsafe fn collapse(start: NonNull<u8>, size: usize) {
    const MADV_COLLAPSE: c_int = 25;
    // SAFETY: the range is ours, and this advice keeps its contents.
    unsafe { advise_linux(start, size, MADV_COLLAPSE) };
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
    require_whole_pages(start, new_size);
    let old = start.as_ptr().cast();
    // SAFETY: with no flags the mapping stays, and grows only into unmapped space.
    let in_place =
        || (unsafe { libc::mremap(old, size, new_size, 0) } == libc::MAP_FAILED).then(errno);
    match keeping_errno(in_place) {
        None => return Some(start),
        Some(libc::ENOMEM) => {}
        // Such as a locked page, which splits the mapping. A move would fail too.
        Some(_) => return None,
    }
    let target = map_aligned(new_size, align, libc::PROT_NONE)?;
    // The kernel counts the growth on top of the target, so make sure that it has that much.
    let spare = map_aligned(new_size - size, page_size(), libc::PROT_NONE);
    // SAFETY: both ranges were just mapped, and nobody has seen them.
    unsafe {
        spare.map_or_else(|| unmap(target, new_size), |spare| unmap(spare, new_size - size));
    }
    spare?;
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
    // SAFETY: the move replaces only `target`, which is ours and empty.
    let moved =
        keeping_errno(|| unsafe { libc::mremap(old, size, new_size, flags, target.as_ptr()) });
    // After a failure, which is now rare, the kernel may have unmapped `target`, and another
    // thread may have mapped the same place. So it is left alone, and costs only address space.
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
