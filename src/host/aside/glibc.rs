//! Blocks from glibc's own allocator.

use crate::host::hooks::{Calls, Contents};
use crate::sys::c_library::glibc_malloc::*;
use core::alloc::Layout;

/// What glibc gives without being asked.
const USUAL_ALIGN: usize = 2 * size_of::<usize>();

/// glibc sets its allocator up in the first call, and expects the process to have one thread then.
pub(in crate::host) fn prepare() {
    const NO_OPTION: i32 = 0;
    __libc_mallopt(NO_OPTION, 0);
}

pub(super) struct Backend;

// SAFETY: blocks come from glibc, with the alignment asked for, and go back to it.
unsafe impl Calls for Backend {
    fn allocate(layout: Layout, contents: Contents) -> *mut u8 {
        if contents == Contents::Zeroed && layout.align() <= USUAL_ALIGN {
            return __libc_calloc(1, layout.size());
        }
        let block = __libc_memalign(layout.align(), layout.size());
        if contents == Contents::Zeroed && !block.is_null() {
            // SAFETY: the block is ours, and has that many bytes.
            unsafe { block.write_bytes(0, layout.size()) };
        }
        block
    }

    unsafe fn release(block: *mut u8, _: Layout) {
        // SAFETY: as the caller promises.
        unsafe { __libc_free(block) }
    }

    unsafe fn resize(block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: as the caller promises. A size of zero would free the block.
        unsafe {
            match layout.align() {
                ..=USUAL_ALIGN => __libc_realloc(block, new_size.max(1)),
                _ => Self::resize_by_copy(block, layout, new_size),
            }
        }
    }
}

/// glibc's `fork` takes its allocator's locks itself.
pub(super) fn lock_for_fork() {}

pub(super) fn unlock_after_fork() {}
