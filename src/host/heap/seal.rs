//! The feature `checked`: the word that each free small block starts with.

use crate::host::geometry::CLASSES;
use core::ptr;

pub(crate) fn seal_of(addr: usize) -> u64 {
    addr as u64 ^ 0xD1CE_5EA1_F4EE_B10C
}

/// # Safety
///
/// `addr` is a small block that nobody else is using.
pub(crate) unsafe fn seal(addr: usize) {
    // SAFETY: every class has at least eight bytes, aligned to eight.
    unsafe { ptr::with_exposed_provenance_mut::<u64>(addr).write(seal_of(addr)) };
}

/// # Safety
///
/// `start` is the memory for a slab of `class`, which the caller has to itself.
pub(super) unsafe fn seal_slab(start: usize, class: usize) {
    let (size, blocks) = (CLASSES[class].size as usize, usize::from(CLASSES[class].blocks));
    // SAFETY: each is a block of that slab.
    (0..blocks).for_each(|index| unsafe { seal(start + index * size) });
}
