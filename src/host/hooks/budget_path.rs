//! The fast path's twin, which serves in its place while budgets exist.
//!
//! It makes the same pop or push, and asks of each address whether the block counts. Only then does
//! it call anything.

use super::budgeted::{self, WholeHeap};
use super::is_marked;
use crate::accounts::budgets::{TREE, marks};
use crate::host::geometry::{BINS_BY_SIZE, CLASSES, last_byte};
use crate::host::heap::Owned;
use crate::host::{homes, switch, thread};
use core::cell::Cell;
use core::ptr;

/// How many allocations a thread makes between looks at whether any budget is left, and how many
/// more for each record that a look may have to read.
const LOOK_EVERY: usize = 1 << 16;
const LOOK_EVERY_PER_RECORD: usize = 256;

std::thread_local! {
    static UNTIL_LOOK: Cell<usize> = const { Cell::new(LOOK_EVERY) };
}

/// A small layout that this path may serve, on this thread.
#[derive(Clone, Copy)]
pub(crate) struct BudgetPath {
    own: Owned<'static>,
    bins: &'static [u8; 2],
}

impl BudgetPath {
    #[inline(always)]
    pub(crate) fn open_for(size: usize, align: usize) -> Option<Self> {
        let last = last_byte(size, align);
        if last >= switch::budget_gate() {
            return None;
        }
        let own = thread::existing().filter(|own| ptr::eq(own.cache(), thread::fast_cache()))?;
        // SAFETY: the gate is at most `SMALL_MAX`, which the table covers.
        Some(Self { own, bins: unsafe { BINS_BY_SIZE.get_unchecked(last / 8) } })
    }

    #[inline(always)]
    fn size(self) -> usize {
        // SAFETY: the table's first column has classes.
        unsafe { CLASSES.get_unchecked(usize::from(self.bins[0])).size as usize }
    }

    /// `None` if the bin is empty.
    #[inline(always)]
    pub(crate) fn allocate(self) -> Option<*mut u8> {
        // SAFETY: the table's first column has classes.
        let addr = unsafe { self.own.pop(self.bins[0].into()) }?;
        UNTIL_LOOK.set(UNTIL_LOOK.get() - 1);
        Some(match UNTIL_LOOK.get() == 0 || marks::counts(addr, self.size()) {
            true => finish_allocation(addr, self.size()),
            false => ptr::with_exposed_provenance_mut(addr),
        })
    }

    /// `false` if the block needs the hooks, or the bin is full.
    ///
    /// # Safety
    ///
    /// `block` is live, has this layout, and is not used again after `true`.
    #[inline(always)]
    pub(crate) unsafe fn release(self, block: *mut u8) -> bool {
        if self.needs_hooks(block) {
            return false;
        }
        let bin = self.bins[usize::from(homes::is_foreign(block.addr(), self.own.cache().home()))];
        // SAFETY: both columns have bins of the block's class, and the caller gives it up.
        unsafe { self.own.push(bin.into(), block.expose_provenance()) }
    }

    /// The block, which does not need the hooks, if it stays in its class.
    #[inline(always)]
    pub(crate) fn resize_in_place(self, block: *mut u8, new: Self) -> Option<*mut u8> {
        (self.bins[0] == new.bins[0]).then(|| {
            self.own.add_other_allocations(1);
            ptr::with_exposed_provenance_mut(block.addr())
        })
    }

    #[inline(always)]
    pub(crate) fn needs_hooks(self, block: *mut u8) -> bool {
        marks::counts(block.addr(), self.size()) || is_marked(block)
    }
}

/// `extern "C"` so that it cannot unwind, and its caller can jump to it.
#[inline(never)]
extern "C" fn finish_allocation(addr: usize, size: usize) -> *mut u8 {
    budgeted::charge(budgeted::mark(addr, size));
    if UNTIL_LOOK.get() == 0 {
        let records = TREE.stop_watching_if_empty(&WholeHeap);
        UNTIL_LOOK.set(LOOK_EVERY.saturating_add(records.saturating_mul(LOOK_EVERY_PER_RECORD)));
    }
    ptr::with_exposed_provenance_mut(addr)
}
