//! The four calls while anything has to see them, or the system allocator serves.
//!
//! From the outside in: the profiler's own memory, allocation tests, tracking and sampling, the
//! misuse checks, and then the heap or the system allocator.

#[cfg(feature = "checked")]
pub(super) mod checked;
#[cfg(feature = "profile")]
pub(crate) mod sampling;
mod switch;

#[cfg(not(feature = "checked"))]
use super::route;
#[cfg(feature = "checked")]
use checked as route;
pub(crate) use switch::watch_this_thread;
pub(super) use switch::{is_on, set_gate_of, watch_every_call, watch_slow_calls};

use super::{Call, process};
use crate::layer::Tracker;
#[cfg(feature = "profile")]
use crate::profile::{samples, scratch};
use crate::testing::scope;
use core::ptr;

pub(super) static TRACKER: Tracker = Tracker::new(watch_every_call);

/// Whether the profiler may have to hear of this block's free.
#[inline(always)]
#[allow(unused_variables, reason = "without the feature no block is marked")]
pub(super) fn is_marked(block: *mut u8) -> bool {
    #[cfg(feature = "profile")]
    return samples::is_marked(block.addr());
    #[cfg(not(feature = "profile"))]
    false
}

fn granted(size: usize, align: usize) -> usize {
    super::route::granted_size(size, align).unwrap_or(size)
}

#[inline(never)]
pub(super) fn allocate(size: usize, align: usize, call: Call) -> *mut u8 {
    process::start();
    #[cfg(feature = "profile")]
    if scratch::is_on() {
        return scratch::allocate(size, align);
    }
    let block = if scope::refuses() { ptr::null_mut() } else { route::allocate(size, align, call) };
    scope::note_request(None, size, !block.is_null());
    if block.is_null() {
        return block;
    }
    if TRACKER.is_on() {
        TRACKER.note_grant(block.addr(), size, granted(size, align));
    }
    sampled(block, size, align)
}

/// Gives the profiler its chance at a new block, if there is one. The call need not be watched.
#[inline(always)]
#[allow(unused_variables, reason = "without the feature nothing is sampled")]
pub(super) fn sampled(block: *mut u8, size: usize, align: usize) -> *mut u8 {
    #[cfg(feature = "profile")]
    if !block.is_null() {
        sampling::consider(block.addr(), size, align);
    }
    block
}

/// # Safety
///
/// `block` is live, has this size and alignment, and is not used again.
#[inline(never)]
pub(super) unsafe fn release(block: *mut u8, size: usize, align: usize) {
    #[cfg(feature = "profile")]
    if let Some(samples::Marked::Scratch) = samples::take(block.addr()) {
        // SAFETY: the mark says where the block is from, and the caller gives it up.
        return unsafe { scratch::release(block, size, align) };
    }
    scope::note_free(size);
    TRACKER.note_release(block.addr());
    // SAFETY: as the caller promises.
    unsafe { route::release(block, size, align) };
}

/// # Safety
///
/// `block` is live and has this size and alignment. Unless the result is null, it is not used
/// again.
#[inline(never)]
pub(super) unsafe fn reallocate(
    block: *mut u8,
    size: usize,
    align: usize,
    new_size: usize,
) -> *mut u8 {
    #[cfg(feature = "profile")]
    if scratch::is_on() || samples::is_marked(block.addr()) {
        // SAFETY: as the caller promises.
        if let Some(moved) = unsafe { sampling::move_if_scratch(block, size, align, new_size) } {
            return moved;
        }
    }
    if scope::refuses() {
        scope::note_request(Some(size), new_size, false);
        return ptr::null_mut();
    }
    #[cfg(feature = "profile")]
    let sampled = sampling::begin_resize(block.addr(), size, align, new_size);
    let tracked = TRACKER.begin_resize(block.addr());
    // SAFETY: as the caller promises.
    let moved = unsafe { route::reallocate(block, size, align, new_size) };
    let address = (!moved.is_null()).then(|| moved.addr());
    scope::note_request(Some(size), new_size, address.is_some());
    tracked.finish(address.map(|address| (address, new_size, granted(new_size, align))));
    #[cfg(feature = "profile")]
    sampled.finish(address);
    moved
}

/// Takes every lock, outermost first.
pub(super) fn hold_for_fork() {
    TRACKER.hold_for_fork();
    #[cfg(feature = "profile")]
    samples::hold_for_fork();
    switch::GATE_CLOSERS.hold_for_fork();
    #[cfg(feature = "checked")]
    checked::LIVE.hold_for_fork();
}

pub(super) fn release_after_fork() {
    #[cfg(feature = "checked")]
    checked::LIVE.release_after_fork();
    switch::GATE_CLOSERS.release_after_fork();
    #[cfg(feature = "profile")]
    samples::release_after_fork();
    TRACKER.release_after_fork();
}
