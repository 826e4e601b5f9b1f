//! The slow calls while something watches them.

use super::thread;
use crate::sys::sync::AtomicUsize;
use crate::sys::sync::Ordering::Relaxed;
use crate::testing::scope;
use core::ptr;

/// How many watchers there are.
// ORDERING: Relaxed throughout. A thread that must see a change has made it itself.
static WATCHERS: AtomicUsize = AtomicUsize::new(0);

#[inline(always)]
pub(super) fn is_on() -> bool {
    WATCHERS.load(Relaxed) != 0
}

/// Starts or stops sending every call of this thread here. The two alternate.
pub(crate) fn set_for_thread(on: bool) {
    WATCHERS.fetch_add(if on { 1 } else { usize::MAX }, Relaxed);
    thread::divert(on);
}

#[cold]
#[inline(never)]
pub(super) fn allocate(size: usize, align: usize, serve: fn(usize, usize) -> *mut u8) -> *mut u8 {
    let block = if scope::refuses() { ptr::null_mut() } else { serve(size, align) };
    scope::note_request(None, size, !block.is_null());
    block
}

/// # Safety
///
/// As for `serve`.
#[cold]
#[inline(never)]
pub(super) unsafe fn release(
    block: *mut u8,
    size: usize,
    align: usize,
    serve: unsafe fn(*mut u8, usize, usize),
) {
    scope::note_free(size);
    // SAFETY: as the caller promises.
    unsafe { serve(block, size, align) };
}

/// # Safety
///
/// As for `serve`.
#[cold]
#[inline(never)]
pub(super) unsafe fn reallocate(
    block: *mut u8,
    size: usize,
    align: usize,
    new_size: usize,
    serve: unsafe fn(*mut u8, usize, usize, usize) -> *mut u8,
) -> *mut u8 {
    // SAFETY: as the caller promises.
    let serve = || unsafe { serve(block, size, align, new_size) };
    let moved = if scope::refuses() { ptr::null_mut() } else { serve() };
    scope::note_request(Some(size), new_size, !moved.is_null());
    moved
}
