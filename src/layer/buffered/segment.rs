//! One block or reservation from the inner source, and the state of its pages.

use crate::sys::{Table, Zeroable};
use core::ops::Range;

/// The state of 64 pages, a bit for each.
#[derive(Clone, Copy, Default)]
pub(super) struct PageGroup {
    pub(super) committed: u64,
    /// Committed, and wholly inside a free range.
    pub(super) idle: u64,
    /// Idle since before the last decay.
    pub(super) aged: u64,
}

// SAFETY: every field is an integer.
unsafe impl Zeroable for PageGroup {}

#[derive(Default)]
pub(super) struct Segment {
    pub(super) start: usize,
    pub(super) size: usize,
    pub(super) committed: usize,
    /// Empty if the inner source has no paging. All of the segment is then committed.
    pub(super) pages: Table<PageGroup>,
    pub(super) page_shift: u32,
    /// A bit for each 64th that may have an idle page, so that a sweep costs what was freed.
    pub(super) idle_parts: u64,
    /// Without paging: the offset from which the bytes are known to be zero.
    pub(super) dirty: usize,
    /// One free range covers it.
    pub(super) is_idle: bool,
    /// Idle since before the last decay.
    pub(super) is_aged: bool,
    /// It belongs to one growing block.
    pub(super) is_exclusive: bool,
    /// Purges since the source was last told that the segment is sparse.
    pub(super) purges: u8,
}

// SAFETY: every field is an integer, a `bool` or a table.
unsafe impl Zeroable for Segment {}

/// The groups that a run of pages touches, each with the bits of its part of the run.
fn groups_of(pages: Range<usize>) -> impl DoubleEndedIterator<Item = (usize, u64)> {
    let groups = if pages.is_empty() { 0..0 } else { pages.start / 64..pages.end.div_ceil(64) };
    groups.map(move |group| {
        let from_start = u64::MAX << pages.start.saturating_sub(group * 64);
        let to_end = u64::MAX >> (group * 64 + 64).saturating_sub(pages.end);
        (group, from_start & to_end)
    })
}

impl Segment {
    pub(super) fn span(&self) -> Range<usize> {
        self.start..self.start + self.size
    }

    pub(super) fn is_paged(&self) -> bool {
        !self.pages.is_empty()
    }

    /// The pages that have a byte in `span`. None without paging.
    pub(super) fn pages_touching(&self, span: &Range<usize>) -> Range<usize> {
        if !self.is_paged() || span.is_empty() {
            return 0..0;
        }
        let page_of = |addr: usize| (addr - self.start) >> self.page_shift;
        page_of(span.start)..page_of(span.end - 1) + 1
    }

    /// The pages that lie wholly in `span`. None without paging.
    pub(super) fn pages_within(&self, span: &Range<usize>) -> Range<usize> {
        if !self.is_paged() {
            return 0..0;
        }
        let first = (span.start - self.start + (1 << self.page_shift) - 1) >> self.page_shift;
        first..((span.end - self.start) >> self.page_shift).max(first)
    }

    fn addr_of(&self, page: usize) -> usize {
        self.start + (page << self.page_shift)
    }

    pub(super) fn update(&mut self, pages: Range<usize>, change: impl Fn(&mut PageGroup, u64)) {
        groups_of(pages).for_each(|(group, bits)| change(&mut self.pages[group], bits));
    }

    /// A page's number, shifted right by this, is its bit in `idle_parts`.
    fn part_shift(&self) -> u32 {
        self.pages.len().next_power_of_two().trailing_zeros()
    }

    /// Notes that `pages` lie wholly in a free range now.
    pub(super) fn mark_idle(&mut self, pages: Range<usize>) {
        if !pages.is_empty() {
            let [first, last] = [pages.start, pages.end - 1].map(|page| page >> self.part_shift());
            self.idle_parts |= (u64::MAX << first) & (u64::MAX >> (63 - last));
            self.update(pages, |group, bits| group.idle |= bits & group.committed);
        }
    }

    /// The address of the first idle page from `addr` on. It forgets the parts that have none.
    pub(super) fn next_idle_page(&mut self, addr: usize) -> Option<usize> {
        let (wanted, shift) = (self.pages_within(&(addr..self.span().end)), self.part_shift());
        let mut parts = self.idle_parts & u64::MAX.unbounded_shl((wanted.start >> shift) as u32);
        while parts != 0 {
            let part = parts.trailing_zeros() as usize;
            let (start, end) = (part << shift, ((part + 1) << shift).min(wanted.end));
            let first_from = |start| self.first_page(start..end, |group| group.idle);
            if let Some(page) = first_from(start.max(wanted.start)) {
                return Some(self.addr_of(page));
            }
            if start >= wanted.start || first_from(start).is_none() {
                self.idle_parts &= !(1 << part);
            }
            parts &= parts - 1;
        }
        None
    }

    fn first_page(&self, pages: Range<usize>, test: impl Fn(&PageGroup) -> u64) -> Option<usize> {
        groups_of(pages).find_map(|(group, bits)| match test(&self.pages[group]) & bits {
            0 => None,
            found => Some(group * 64 + found.trailing_zeros() as usize),
        })
    }

    /// The addresses of the first run of pages that pass `test`.
    pub(super) fn first_run(
        &self,
        pages: Range<usize>,
        test: impl Fn(&PageGroup) -> u64,
    ) -> Option<Range<usize>> {
        let first = self.first_page(pages.clone(), &test)?;
        let end = self.first_page(first..pages.end, |group| !test(group)).unwrap_or(pages.end);
        Some(self.addr_of(first)..self.addr_of(end))
    }

    pub(super) fn first_uncommitted(&self, span: &Range<usize>) -> Option<Range<usize>> {
        self.first_run(self.pages_touching(span), |group| !group.committed)
    }

    /// Whether `span` has a committed page near its start, or no whole page at all. Its first page
    /// alone would not do: a purged hole that has merged would hide all the memory behind it.
    pub(super) fn starts_warm(&self, span: &Range<usize>) -> bool {
        const NEAR: usize = 1 << 20;
        let pages = self.pages_within(span);
        let near = pages.start..pages.end.min(pages.start + (NEAR >> self.page_shift).max(1));
        near.is_empty() || self.first_page(near, |group| group.committed).is_some()
    }

    /// How many leading bytes of `span` may have been written, given that a commit zeroes.
    pub(super) fn written_in(&self, span: &Range<usize>) -> usize {
        let last_committed =
            groups_of(self.pages_touching(span)).rev().find_map(|(group, bits)| {
                Some(group * 64 + (self.pages[group].committed & bits).checked_ilog2()? as usize)
            });
        let end = last_committed.map_or(self.start + self.dirty, |page| self.addr_of(page + 1));
        end.saturating_sub(span.start).min(span.len())
    }

    /// Marks everything that is idle now as aged.
    pub(super) fn age(&mut self) {
        self.is_aged = self.is_idle;
        // The test keeps untouched pages of the table untouched.
        for group in self.pages.iter_mut().filter(|group| group.aged != group.idle) {
            group.aged = group.idle;
        }
    }
}
