//! A backend whose memory is loom cells, so that each hand-over of a block has to be ordered.
//!
//! Its own records are outside loom, and it never reuses an address. So it orders nothing.

use crate::source::{Addr, AllocError, Block, Host, Paging, Request, Source};
use core::cell::{Cell, RefCell};
use loom::cell::UnsafeCell;
use std::collections::BTreeMap;

/// The bytes that one cell stands for.
const CELL: usize = 16;
pub(crate) const PAGE: usize = 64;

struct Content {
    payload: UnsafeCell<()>,
    is_in_use: bool,
}

pub(crate) struct Memory {
    is_paged: bool,
    next: Cell<usize>,
    /// By address: all that is committed.
    cells: RefCell<BTreeMap<usize, Content>>,
    peak: Cell<usize>,
}

impl Memory {
    pub(crate) fn new() -> Self {
        Self { is_paged: false, next: PAGE.into(), cells: RefCell::default(), peak: 0.into() }
    }

    pub(crate) fn paged() -> Self {
        Self { is_paged: true, ..Self::new() }
    }

    pub(crate) fn committed(&self) -> usize {
        self.cells.borrow().len() * CELL
    }

    pub(crate) fn peak(&self) -> usize {
        self.peak.get()
    }

    /// Writes a block that was just handed out. Fails if anybody else has a part of it, or if its
    /// last use is not ordered before this one.
    pub(crate) fn begin_use(&self, start: usize, size: usize) {
        self.write(start, size, false, true);
    }

    /// Writes a block that is about to be freed.
    pub(crate) fn end_use(&self, start: usize, size: usize) {
        self.write(start, size, true, false);
    }

    fn write(&self, start: usize, size: usize, was_in_use: bool, is_in_use: bool) {
        let mut cells = self.cells.borrow_mut();
        for addr in (start..start + size).step_by(CELL) {
            let cell = cells.get_mut(&addr).unwrap_or_else(|| panic!("{addr} is not committed"));
            assert_eq!(cell.is_in_use, was_in_use, "whether {addr} is in use");
            cell.is_in_use = is_in_use;
            cell.payload.with_mut(|_| ());
        }
    }

    fn add(&self, start: usize, size: usize) {
        for addr in (start..start + size).step_by(CELL) {
            let content = Content { payload: UnsafeCell::new(()), is_in_use: false };
            let before = self.cells.borrow_mut().insert(addr, content);
            assert!(before.is_none(), "{addr} is committed twice");
        }
        self.peak.set(self.peak().max(self.committed()));
    }

    fn remove(&self, start: usize, size: usize) {
        self.write(start, size, false, false);
        self.cells.borrow_mut().retain(|addr, _| !(start..start + size).contains(addr));
    }

    fn next_range(&self, size: usize) -> usize {
        self.next.replace(self.next.get() + size)
    }
}

// SAFETY: ranges never overlap, and the addresses are never read through.
unsafe impl Source for Memory {
    type Space = Host;

    fn quantum(&self) -> usize {
        PAGE
    }

    fn allocate(&self, request: Request) -> Result<Block<Host>, AllocError> {
        let size = request.size().next_multiple_of(PAGE);
        let start = self.next_range(size);
        self.add(start, size);
        Ok(Block::new(Addr::new(start), size))
    }

    unsafe fn release(&self, block: Block<Host>) {
        self.remove(block.addr.get(), block.size);
    }

    fn paging(&self) -> Option<&dyn Paging<Host>> {
        self.is_paged.then_some(self)
    }
}

// SAFETY: as for `Source`.
unsafe impl Paging<Host> for Memory {
    fn page_size(&self) -> usize {
        PAGE
    }

    fn reserve(&self, size: usize) -> Result<Addr<Host>, AllocError> {
        Ok(Addr::new(self.next_range(size)))
    }

    unsafe fn unreserve(&self, start: Addr<Host>, size: usize, committed: usize) {
        let before = self.committed();
        for page in (start.get()..start.get() + size).step_by(PAGE) {
            if self.cells.borrow().contains_key(&page) {
                self.remove(page, PAGE);
            }
        }
        assert_eq!(before - self.committed(), committed);
    }

    unsafe fn commit(&self, start: Addr<Host>, size: usize, _: bool) -> Result<(), AllocError> {
        self.add(start.get(), size);
        Ok(())
    }

    unsafe fn purge(&self, start: Addr<Host>, size: usize) -> bool {
        self.remove(start.get(), size);
        true
    }
}
