//! The blocks of C's `malloc` that the heap does not serve.
//!
//! Once `malloc` is the heap, the system allocator leads back here. So these serve the bypass, what
//! the C library allocates in the heap's own calls, and requests that come before the settings can
//! be read. A table has each block's layout, since `free` is not told it.
//!
//! # Progress
//!
//! Blocking, for the length of a table operation. No other lock is taken under one of these.

#[cfg_attr(all(target_env = "gnu", not(target_feature = "crt-static")), path = "glibc.rs")]
#[cfg_attr(any(not(target_env = "gnu"), target_feature = "crt-static"), path = "pages.rs")]
mod backend;

use super::hooks::{Calls, Contents};
use crate::records::ShardedMap;
use crate::sys::c_library::keeping_errno;
use crate::sys::{Zeroable, abort_with};
use backend::Backend;
use core::alloc::Layout;
use core::ptr;

pub(super) use backend::prepare;

#[derive(Clone, Copy, Default)]
struct Entry {
    size: usize,
    align_bits: u8,
    is_counted: bool,
}

// SAFETY: the fields are integers and a flag, whose defaults are zero.
unsafe impl Zeroable for Entry {}

static BLOCKS: ShardedMap<Entry> = ShardedMap::new();

/// `false` if the OS has no memory for the entry.
fn enter(block: *mut u8, layout: Layout, is_counted: bool) -> bool {
    let entry = Entry { size: layout.size(), align_bits: layout.align().ilog2() as u8, is_counted };
    BLOCKS.lock(block.addr()).insert(block.addr(), entry)
}

/// The layout of a live block, and whether it is [counted](set_counted).
pub(crate) fn find(block: *mut u8) -> Option<(Layout, bool)> {
    let entry = BLOCKS.lock(block.addr()).get(block.addr())?;
    Some((Layout::from_size_align(entry.size, 1 << entry.align_bits).ok()?, entry.is_counted))
}

/// Says whether the bypass counts a block that C has. If so, its free has to pass the hooks, which
/// then come back with it by way of the system allocator.
pub(crate) fn set_counted(block: *mut u8, layout: Layout, is_counted: bool) {
    if !enter(block, layout, is_counted) {
        stop_for_want_of_a_table();
    }
}

fn stop_for_want_of_a_table() -> ! {
    abort_with(format_args!("the OS has no memory left for the table of blocks outside the heap"))
}

pub(crate) struct Aside;

// SAFETY: blocks come from the backend and go back to it with the same layout.
unsafe impl Calls for Aside {
    fn allocate(layout: Layout, contents: Contents) -> *mut u8 {
        let block = keeping_errno(|| Backend::allocate(layout, contents));
        if block.is_null() || enter(block, layout, false) {
            return block;
        }
        // SAFETY: the block is new, and nobody has seen it.
        unsafe { Backend::release(block, layout) };
        ptr::null_mut()
    }

    unsafe fn release(block: *mut u8, layout: Layout) {
        BLOCKS.lock(block.addr()).remove(block.addr());
        // SAFETY: as the caller promises.
        keeping_errno(|| unsafe { Backend::release(block, layout) });
    }

    unsafe fn resize(block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // Taken out first, since another thread may get the old address at once.
        BLOCKS.lock(block.addr()).remove(block.addr());
        // SAFETY: as the caller promises.
        let moved = keeping_errno(|| unsafe { Backend::resize(block, layout, new_size) });
        match Layout::from_size_align(new_size, layout.align()) {
            Ok(resized) if !moved.is_null() => set_counted(moved, resized, false),
            _ => set_counted(block, layout, false),
        }
        moved
    }
}

pub(super) fn lock_for_fork() {
    BLOCKS.lock_for_fork();
    backend::lock_for_fork();
}

pub(super) fn unlock_after_fork() {
    backend::unlock_after_fork();
    BLOCKS.unlock_after_fork();
}
