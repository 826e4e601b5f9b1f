//! Every call that the fast path does not finish, and the one place that composes the hooks.
//!
//! The entry points are `extern "C"` so that a panic, which would be a bug here, aborts rather than
//! unwinds out of the allocator.

use super::exit;
use crate::host::hooks::{
    self, Calls, Checked, Contents, Either, FromHeap, FromSystem, OnRefusal, Sampled, Scoped,
    Scratch, Tracked,
};
use crate::host::{self, switch};
use crate::layer::Refusal;
use crate::{observe, sys};
use core::alloc::Layout;

/// While anything has to see each call, or the system allocator serves.
type Watched = Scratch<Scoped<Tracked<Sampled<Checked<Either<Heap, System>>>>>>;
/// At all other times.
type Unwatched = Sampled<Heap>;

type Heap = FromHeap<Report>;
type System = FromSystem<Report>;

struct Report;

impl OnRefusal for Report {
    fn refused(size: usize, refusal: Refusal) {
        observe::refusal::report(size, refusal);
    }
}

/// Keeps the rare watched call out of the line of the common one.
#[inline(never)]
fn watched<R>(call: impl FnOnce() -> R) -> R {
    // The first call of all is watched, so this is where the heap starts.
    host::start();
    exit::arrange_output();
    call()
}

/// # Safety
///
/// The size and the alignment are those of a layout.
#[inline(always)]
unsafe fn allocate_as(size: usize, align: usize, contents: Contents) -> *mut u8 {
    // SAFETY: as the caller promises.
    let layout = unsafe { Layout::from_size_align_unchecked(size, align) };
    match switch::is_on() {
        true => watched(move || Watched::allocate(layout, contents)),
        false => Unwatched::allocate(layout, contents),
    }
}

/// # Safety
///
/// The size and the alignment are those of a layout.
#[inline(never)]
pub(super) unsafe extern "C" fn allocate(size: usize, align: usize) -> *mut u8 {
    // SAFETY: as the caller promises.
    unsafe { allocate_as(size, align, Contents::Any) }
}

/// # Safety
///
/// As for [`allocate`].
#[inline(never)]
pub(super) unsafe extern "C" fn allocate_zeroed(size: usize, align: usize) -> *mut u8 {
    // SAFETY: as the caller promises.
    unsafe { allocate_as(size, align, Contents::Zeroed) }
}

/// # Safety
///
/// As for [`Calls::release`], with the layout in two parts.
#[inline(never)]
pub(super) unsafe extern "C" fn release(block: *mut u8, size: usize, align: usize) {
    if sys::has_killed_other_threads() {
        return;
    }
    // SAFETY: as the caller promises. A block that is not the heap's is always watched.
    unsafe {
        let layout = Layout::from_size_align_unchecked(size, align);
        match switch::is_on() || hooks::is_marked(block) {
            true => watched(move || Watched::release(block, layout)),
            false => Heap::release(block, layout),
        }
    }
}

/// # Safety
///
/// As for [`Calls::resize`], with the layout in two parts.
#[inline(never)]
pub(super) unsafe extern "C" fn resize(
    block: *mut u8,
    size: usize,
    align: usize,
    new_size: usize,
) -> *mut u8 {
    // SAFETY: as in `release`.
    unsafe {
        let layout = Layout::from_size_align_unchecked(size, align);
        match switch::is_on() || hooks::is_marked(block) {
            true => watched(move || Watched::resize(block, layout, new_size)),
            false => Unwatched::resize(block, layout, new_size),
        }
    }
}
