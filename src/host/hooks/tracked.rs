//! Tells the tracker of each block.

use super::calls::{Calls, Contents, resized};
use crate::host::{granted_size, switch};
use crate::layer::Tracker;
use core::alloc::Layout;

pub(crate) static TRACKER: Tracker = Tracker::new(switch::watch_every_call);

pub(crate) struct Tracked<C>(C);

// SAFETY: blocks come from `C` and go back to it unchanged.
unsafe impl<C: Calls> Calls for Tracked<C> {
    fn allocate(layout: Layout, contents: Contents) -> *mut u8 {
        let block = C::allocate(layout, contents);
        if !block.is_null() && TRACKER.is_on() {
            TRACKER.note_grant(block.addr(), layout.size(), granted_size(layout));
        }
        block
    }

    unsafe fn release(block: *mut u8, layout: Layout) {
        TRACKER.note_release(block.addr());
        // SAFETY: as the caller promises.
        unsafe { C::release(block, layout) }
    }

    unsafe fn resize(block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        let lifted = TRACKER.begin_resize(block.addr());
        // SAFETY: as the caller promises.
        let (moved, new) =
            unsafe { (C::resize(block, layout, new_size), resized(layout, new_size)) };
        lifted.finish((!moved.is_null()).then(|| (moved.addr(), new_size, granted_size(new))));
        moved
    }
}
