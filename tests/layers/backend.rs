//! A backend of bare numbers. No memory is behind them, so a layer that read a block would crash.

use millpond::source::{Addr, AllocError, Block, Paging, Request, Source, SourceMut};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

pub const PAGE: usize = 4096;
const DENSE: usize = 16 * PAGE;

pub enum Numbers {}

#[derive(Default)]
pub struct State {
    /// The sizes of blocks and reservations.
    ranges: BTreeMap<usize, usize>,
    /// Each usable page, with a bit for each sixteenth that has been written.
    pages: BTreeMap<usize, u16>,
    locked_pages: BTreeSet<usize>,
    next: usize,
    pub capacity: usize,
    pub calls: usize,
    /// The calls that fail, by their number.
    pub failing: Range<usize>,
}

pub struct Backend {
    is_paged: bool,
    state: Mutex<State>,
}

fn pages(start: usize, size: usize) -> impl Iterator<Item = usize> {
    (start / PAGE * PAGE..start + size).step_by(PAGE)
}

impl State {
    fn call(&mut self, requested: usize) -> Result<(), AllocError> {
        self.calls += 1;
        let is_full = requested > self.capacity.saturating_sub(self.pages.len() * PAGE);
        match is_full || self.failing.contains(&(self.calls - 1)) {
            true => Err(AllocError::Exhausted { requested }),
            false => Ok(()),
        }
    }

    /// Ranges touch where they can, so that a merge across an edge would show.
    fn add_range(&mut self, size: usize, align: usize) -> Result<usize, AllocError> {
        let start = self.next.next_multiple_of(align);
        self.next = start
            .checked_add(size)
            .filter(|_| size <= 1 << 28)
            .ok_or(AllocError::TooLarge { requested: size, most: 1 << 28 })?;
        self.ranges.insert(start, size);
        Ok(start)
    }

    fn add_pages(&mut self, start: usize, size: usize) {
        assert!(pages(start, size).all(|page| self.pages.insert(page, 0).is_none()));
    }

    fn remove_range(&mut self, start: usize, size: usize) -> usize {
        assert_eq!(self.ranges.remove(&start), Some(size));
        pages(start, size).filter_map(|page| self.pages.remove(&page)).count() * PAGE
    }
}

impl Backend {
    pub fn plain() -> Self {
        let state = State { capacity: 1 << 28, ..State::default() };
        Self { is_paged: false, state: Mutex::new(state) }
    }

    pub fn paged() -> Self {
        Self { is_paged: true, ..Self::plain() }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn held(&self) -> usize {
        self.state().pages.len() * PAGE
    }

    pub fn is_empty(&self) -> bool {
        self.state().ranges.is_empty()
    }

    /// Makes a purge of this page fail.
    pub fn lock_page(&self, addr: usize) {
        self.state().locked_pages.insert(addr);
    }

    /// Checks that a new block is usable and as clean as it says, and then writes all of it.
    pub fn write(&self, block: Block<Numbers>) {
        let (start, end, mut state) =
            (block.addr.get(), block.addr.get() + block.size, self.state());
        for page in pages(start, block.size) {
            let written = state.pages.get_mut(&page).expect("a block's page is not committed");
            for part in (start.max(page)..end.min(page + PAGE)).step_by(PAGE / 16) {
                let bit = 1 << (part % PAGE / (PAGE / 16));
                assert!(*written & bit == 0 || part < start + block.dirty, "{block:?} is dirty");
                *written |= bit;
            }
        }
    }

    pub fn assert_usable(&self, block: Block<Numbers>) {
        let state = self.state();
        assert!(pages(block.addr.get(), block.size).all(|page| state.pages.contains_key(&page)));
    }
}

// SAFETY: ranges never overlap, and nobody reads through the addresses.
unsafe impl Source for Backend {
    type Space = Numbers;

    fn quantum(&self) -> usize {
        PAGE
    }

    fn allocate(&self, request: Request) -> Result<Block<Numbers>, AllocError> {
        let (size, mut state) =
            (self.granted_size(request.size()).unwrap_or(usize::MAX), self.state());
        state.call(size)?;
        let start = state.add_range(size, request.align().max(PAGE))?;
        state.add_pages(start, size);
        Ok(Block::zeroed(Addr::new(start), size))
    }

    unsafe fn release(&self, block: Block<Numbers>) {
        assert_eq!(self.state().remove_range(block.addr.get(), block.size), block.size);
    }

    fn paging(&self) -> Option<&dyn Paging<Numbers>> {
        self.is_paged.then_some(self)
    }
}

// SAFETY: as for `Source`.
unsafe impl Paging<Numbers> for Backend {
    fn page_size(&self) -> usize {
        PAGE
    }

    fn dense_size(&self) -> usize {
        DENSE
    }

    fn commits_zeroed(&self) -> bool {
        true
    }

    fn reserve(&self, size: usize) -> Result<Addr<Numbers>, AllocError> {
        let mut state = self.state();
        state.call(0)?;
        state.add_range(size, DENSE).map(Addr::new)
    }

    unsafe fn unreserve(&self, start: Addr<Numbers>, size: usize, committed: usize) {
        assert_eq!(self.state().remove_range(start.get(), size), committed);
    }

    unsafe fn commit(&self, start: Addr<Numbers>, size: usize, _: bool) -> Result<(), AllocError> {
        let (start, mut state) = (start.get(), self.state());
        let (first, length) = state.ranges.range(..=start).next_back().unwrap();
        assert!(start + size <= first + length && (start | size).is_multiple_of(PAGE));
        state.call(size).map(|()| state.add_pages(start, size))
    }

    unsafe fn purge(&self, start: Addr<Numbers>, size: usize) -> bool {
        let (start, mut state) = (start.get(), self.state());
        let works =
            state.call(0).is_ok() && state.locked_pages.range(start..start + size).count() == 0;
        assert!(!works || pages(start, size).all(|page| state.pages.remove(&page).is_some()));
        works
    }

    unsafe fn grow(
        &self,
        start: Addr<Numbers>,
        size: usize,
        new_size: usize,
        _: bool,
    ) -> Result<Addr<Numbers>, AllocError> {
        let mut state = self.state();
        state.call(new_size - size)?;
        let moved = state.add_range(new_size, DENSE)?;
        assert_eq!(state.remove_range(start.get(), size), size);
        state.add_pages(moved, new_size);
        Ok(Addr::new(moved))
    }
}

/// The backend as a source that needs `&mut`.
pub struct Exclusive<'a>(pub &'a Backend);

// SAFETY: every call goes unchanged to the backend.
unsafe impl SourceMut for Exclusive<'_> {
    type Space = Numbers;

    fn quantum(&self) -> usize {
        PAGE
    }

    fn allocate(&mut self, request: Request) -> Result<Block<Numbers>, AllocError> {
        self.0.allocate(request)
    }

    unsafe fn release(&mut self, block: Block<Numbers>) {
        // SAFETY: the block is the backend's.
        unsafe { self.0.release(block) }
    }
}
