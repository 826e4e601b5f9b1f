//! Chooses who serves a watched call: the heap, or the system allocator.

use super::calls::{Calls, Contents};
use crate::host::is_bypassed;
use core::alloc::Layout;

/// `Bypass` under `MILLPOND_BYPASS` or where the heap has no backend, and otherwise `Usual`.
pub(crate) struct Either<Usual, Bypass>(Usual, Bypass);

// SAFETY: a block goes back where it came from, since the choice never changes.
unsafe impl<Usual: Calls, Bypass: Calls> Calls for Either<Usual, Bypass> {
    #[inline]
    fn allocate(layout: Layout, contents: Contents) -> *mut u8 {
        (if is_bypassed() { Bypass::allocate } else { Usual::allocate })(layout, contents)
    }

    #[inline]
    unsafe fn release(block: *mut u8, layout: Layout) {
        // SAFETY: as the caller promises.
        unsafe { (if is_bypassed() { Bypass::release } else { Usual::release })(block, layout) }
    }

    #[inline]
    unsafe fn resize(block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        let resize = if is_bypassed() { Bypass::resize } else { Usual::resize };
        // SAFETY: as the caller promises.
        unsafe { resize(block, layout, new_size) }
    }
}
