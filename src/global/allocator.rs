//! The feature `allocator-api2`: the heap and a budget as allocators for single collections.

use super::HostHeap;
use crate::budget::Budget;
use allocator_api2::alloc::{AllocError, Allocator};
use core::alloc::{GlobalAlloc, Layout};
use core::ptr::NonNull;

type Granted = Result<NonNull<[u8]>, AllocError>;

/// A global allocator takes no size of zero, so such a block is only an aligned address.
fn granted(layout: Layout, obtain: impl FnOnce() -> *mut u8) -> Granted {
    let start = match layout.size() {
        0 => core::ptr::without_provenance_mut(layout.align()),
        _ => obtain(),
    };
    Ok(NonNull::slice_from_raw_parts(NonNull::new(start).ok_or(AllocError)?, layout.size()))
}

/// # Safety
///
/// `block` is a live one of `HostHeap` as an `Allocator`, and has the layout `old`.
unsafe fn resize(block: NonNull<u8>, old: Layout, new: Layout) -> Granted {
    if old.align() == new.align() && old.size() != 0 && new.size() != 0 {
        // SAFETY: as the caller promises, and the new size is that of a layout with this alignment.
        return granted(new, || unsafe { HostHeap.realloc(block.as_ptr(), old, new.size()) });
    }
    let moved = HostHeap.allocate(new)?;
    // SAFETY: the blocks are distinct, and both have that many bytes. The old one is given up.
    unsafe {
        block.copy_to_nonoverlapping(moved.cast(), old.size().min(new.size()));
        HostHeap.deallocate(block, old);
    }
    Ok(moved)
}

// SAFETY: every value is the same heap, which keeps a block until it is freed. A block is reported
// with the size that was asked for, so the only layout that fits it is its own.
unsafe impl Allocator for HostHeap {
    fn allocate(&self, layout: Layout) -> Granted {
        // SAFETY: `granted` makes the call only for a size that is not zero.
        granted(layout, || unsafe { self.alloc(layout) })
    }

    fn allocate_zeroed(&self, layout: Layout) -> Granted {
        // SAFETY: as in `allocate`.
        granted(layout, || unsafe { self.alloc_zeroed(layout) })
    }

    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
        if layout.size() != 0 {
            // SAFETY: a block that has bytes came from the heap, with this layout.
            unsafe { self.dealloc(block.as_ptr(), layout) };
        }
    }

    unsafe fn grow(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Granted {
        // SAFETY: as the caller promises.
        unsafe { resize(block, old, new) }
    }

    unsafe fn shrink(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Granted {
        // SAFETY: as the caller promises.
        unsafe { resize(block, old, new) }
    }
}

/// Charges the collection to this budget, wherever it is used. At a limit the thread's own
/// [`WhenOver`](crate::budget::WhenOver) applies, so a `push` overdraws unless the caller has chosen
/// otherwise.
// SAFETY: every call goes to `HostHeap`, and a block does not depend on its budget's handles.
unsafe impl Allocator for Budget {
    fn allocate(&self, layout: Layout) -> Granted {
        self.charging(|| HostHeap.allocate(layout))
    }

    fn allocate_zeroed(&self, layout: Layout) -> Granted {
        self.charging(|| HostHeap.allocate_zeroed(layout))
    }

    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
        // SAFETY: as the caller promises.
        unsafe { HostHeap.deallocate(block, layout) }
    }

    unsafe fn grow(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Granted {
        // SAFETY: as the caller promises.
        self.charging(|| unsafe { resize(block, old, new) })
    }

    unsafe fn shrink(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Granted {
        // SAFETY: as the caller promises.
        self.charging(|| unsafe { resize(block, old, new) })
    }
}
