//! Records that are used again and again, and can be given back inside an allocator call.
//!
//! Their pages are not charged to the heap's limit: budgets must work when the heap is full.
//!
//! # Progress
//!
//! Lock-free, unless every record is taken.

use super::super::LANES;
use crate::records::{Arena, Id, IdStack, Linked};
use crate::source::{AllocError, Block, Host, Request, Source};
use crate::sys::sync::{array_of, const_fn};
use crate::sys::{self, Locked, Zeroable};
use core::alloc::Layout;
use crossbeam_utils::CachePadded;

/// Gives leave for any record, and has no blocks.
pub(crate) struct Uncharged;

// SAFETY: it grants nothing.
unsafe impl Source for Uncharged {
    type Space = Host;

    fn quantum(&self) -> usize {
        1
    }

    fn allocate(&self, _: Request) -> Result<Block<Host>, AllocError> {
        Err(AllocError::Unsupported)
    }

    unsafe fn release(&self, _: Block<Host>) {}
}

/// Where the calling thread starts to look in anything that has [`LANES`].
#[inline]
pub(super) fn lane() -> usize {
    ((sys::current_thread() as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 40) as usize % LANES
}

pub(super) struct Recycler<T> {
    pub(super) all: Arena<T>,
    /// Whoever holds it sees every record that there is.
    pub(super) growth: Locked<()>,
    free: [CachePadded<IdStack>; LANES],
}

impl<T: Linked + Zeroable> Recycler<T> {
    const_fn! {
        pub(super) fn new() -> Self {
            Self {
                all: Arena::new(if LANES < 2 { 2 } else { LANES as u32 }),
                growth: Locked::new(()),
                free: array_of!(CachePadded::new(IdStack::new())),
            }
        }
    }

    /// A record as its last user left it. Aborts, as a `Box` does, if the OS has no memory.
    #[inline]
    pub(super) fn take(&self) -> (Id, &T) {
        self.free[lane()].pop(&self.all).unwrap_or_else(|| self.take_from_anywhere())
    }

    #[cold]
    fn take_from_anywhere(&self) -> (Id, &T) {
        let add = || {
            let _growth = self.growth.lock();
            self.all.add(&Uncharged).ok()
        };
        let found = self.free.iter().find_map(|stack| stack.pop(&self.all)).or_else(add);
        found.unwrap_or_else(|| std::alloc::handle_alloc_error(Layout::new::<T>()))
    }

    #[inline]
    pub(super) fn give_back(&self, id: Id, record: &T) {
        self.free[lane()].push(id, record);
    }
}
