//! Counts calls for allocation tests, and refuses the ones that a test has planned to fail.

use super::calls::{Calls, Contents};
use crate::accounts::scopes::{self, Tally};
use crate::host::switch;
use core::alloc::Layout;
use core::hint::black_box;
use core::ptr;
use once_cell::race::OnceBool;

/// Runs `work`, counts this thread's calls, and refuses the one after `until_refusal` requests.
pub(crate) fn run_in_scope<R>(until_refusal: Option<u64>, work: impl FnOnce() -> R) -> (R, Tally) {
    switch::watching_this_thread(|| scopes::run(until_refusal, work))
}

/// Whether the heap is the program's global allocator. The first call allocates, to find out.
pub(crate) fn is_global() -> bool {
    static IS_GLOBAL: OnceBool = OnceBool::new();
    IS_GLOBAL.get_or_init(|| {
        let probe = || {
            let mut bytes = Vec::<u8>::new();
            // A full heap refuses, which answers the question as well.
            let _ = bytes.try_reserve(1);
            drop(black_box(bytes));
        };
        let ((), tally) = run_in_scope(None, probe);
        tally.num_allocs + tally.num_failures != 0
    })
}

pub(crate) struct Scoped<C>(C);

fn counted(replaced: Option<usize>, size: usize, serve: impl FnOnce() -> *mut u8) -> *mut u8 {
    let block = if scopes::refuses() { ptr::null_mut() } else { serve() };
    scopes::note_request(replaced, size, !block.is_null());
    block
}

// SAFETY: blocks come from `C` and go back to it unchanged.
unsafe impl<C: Calls> Calls for Scoped<C> {
    fn allocate(layout: Layout, contents: Contents) -> *mut u8 {
        counted(None, layout.size(), || C::allocate(layout, contents))
    }

    unsafe fn release(block: *mut u8, layout: Layout) {
        scopes::note_free(layout.size());
        // SAFETY: as the caller promises.
        unsafe { C::release(block, layout) }
    }

    unsafe fn resize(block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: as the caller promises.
        counted(Some(layout.size()), new_size, || unsafe { C::resize(block, layout, new_size) })
    }
}
