//! The profiler's own memory, which comes straight from the OS.
//!
//! A profile is needed most when the heap is full. So reading one stays outside the limit, the stats
//! and the profile itself. Each such block is marked, so that any thread can free it later.

use super::calls::{Calls, Contents};
use crate::accounts::samples::{self, Marked, chunks};
use crate::host::switch;
use crate::sys::reentry;
use core::alloc::Layout;
use core::cell::Cell;
use core::hint::black_box;
use core::ptr;

std::thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

#[inline]
fn is_on() -> bool {
    DEPTH.get() != 0
}

/// Runs `work` with this thread's allocations as scratch.
pub(crate) fn with<R>(work: impl FnOnce() -> R) -> R {
    struct Leave;
    impl Drop for Leave {
        fn drop(&mut self) {
            DEPTH.set(DEPTH.get() - 1);
            if !is_on() {
                chunks::unmap_empty();
            }
        }
    }
    switch::watching_this_thread(|| {
        DEPTH.set(DEPTH.get() + 1);
        let _leave = Leave;
        // The compiler takes it that an allocation reads none of our memory, such as the depth.
        reentry::aside(|| black_box(black_box(work)()))
    })
}

/// The chunk of a block that is scratch.
fn chunk_of(block: *mut u8) -> Option<usize> {
    match samples::is_marked(block.addr()).then(|| samples::get(block.addr()))?? {
        Marked::Scratch { chunk } => Some(chunk),
        Marked::Sample { .. } => None,
    }
}

pub(crate) struct Scratch<C>(C);

// SAFETY: a block is either from a chunk and marked so, or goes to `C` unchanged.
unsafe impl<C: Calls> Calls for Scratch<C> {
    fn allocate(layout: Layout, contents: Contents) -> *mut u8 {
        if !is_on() {
            return C::allocate(layout, contents);
        }
        let Some((block, chunk)) = chunks::take_zeroed(layout) else { return ptr::null_mut() };
        if samples::put(block, Marked::Scratch { chunk }) {
            return ptr::with_exposed_provenance_mut(block);
        }
        // SAFETY: the block is new, and nobody has seen it.
        unsafe { chunks::give_back(block, chunk, layout) };
        ptr::null_mut()
    }

    unsafe fn release(block: *mut u8, layout: Layout) {
        let Some(chunk) = chunk_of(block) else {
            // SAFETY: as the caller promises.
            return unsafe { C::release(block, layout) };
        };
        samples::take(block.addr());
        // SAFETY: the mark names the chunk that it was taken from, with this layout.
        let is_chunk_empty = unsafe { chunks::give_back(block.addr(), chunk, layout) };
        // Work that is under way would map it again at once.
        if is_chunk_empty && !is_on() {
            chunks::unmap_empty();
        }
    }

    unsafe fn resize(block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        let is_scratch = is_on() || chunk_of(block).is_some();
        let resize = if is_scratch { Self::resize_by_copy } else { C::resize };
        // SAFETY: as the caller promises.
        unsafe { resize(block, layout, new_size) }
    }
}
