//! Giving memory back to the inner source: idle segments whole, and free pages by purging.

use super::Buffered;
use super::book::Book;
use super::segment::Segment;
use crate::layer::trim_through;
use crate::records::free_table;
use crate::source::{Addr, Block, Source};
use core::ops::Range;

/// The most that one step purges, so that a request waiting behind it does not wait long.
const LARGEST_STEP: usize = 32 << 20;

#[derive(Clone, Copy)]
struct Sweep {
    only_aged: bool,
    /// Runs of pages are trimmed to multiples of this power of two.
    unit: usize,
    /// Nothing below this address is looked at again.
    cursor: usize,
    wanted: usize,
}

enum Step {
    Return(Segment),
    Purge(Range<usize>),
    Skip,
}

impl<S: Source> Buffered<S> {
    /// Gives back every idle segment and purges every free page, then trims the inner source.
    /// Returns the bytes that reached the backend.
    pub fn flush(&self) -> usize {
        trim_through(&self.inner, || self.give_back(usize::MAX))
    }

    /// Gives back at least `wanted` bytes if there are that many, and returns how many it was.
    pub(crate) fn give_back(&self, wanted: usize) -> usize {
        self.sweep(wanted, false)
    }

    /// Gives back what has not been used since the last call, except that `keep` bytes may stay.
    pub(crate) fn decay(&self, keep: usize) -> usize {
        let given = self.sweep(self.cached_bytes().saturating_sub(keep), true);
        self.book.lock().segments_mut().iter_mut().for_each(Segment::age);
        given
    }

    fn sweep(&self, wanted: usize, only_aged: bool) -> usize {
        // Whole huge pages go first, since purging a part of one breaks it up.
        let units =
            self.inner.paging().map_or([1, 1], |paging| [paging.dense_size(), paging.page_size()]);
        let one_pass = wanted == usize::MAX || units[0] == units[1];
        let mut given = 0;
        for &unit in &units[usize::from(one_pass)..] {
            let mut sweep =
                Sweep { only_aged, unit, cursor: 0, wanted: wanted.saturating_sub(given) };
            while let Some(bytes) = self.step(&mut sweep) {
                given += bytes;
                sweep.wanted = sweep.wanted.saturating_sub(bytes);
            }
        }
        given
    }

    /// Returns the bytes given back, or `None` when the sweep is over.
    fn step(&self, sweep: &mut Sweep) -> Option<usize> {
        let _alone = self.sweeping.lock();
        let mut book = self.book.lock();
        let step = sweep.next_step(&mut book)?;
        self.unlock(book);
        match step {
            Step::Skip => Some(0),
            Step::Return(segment) => {
                let committed = segment.committed;
                self.return_segment(segment);
                Some(committed)
            }
            Step::Purge(run) => {
                let paging = self.inner.paging()?;
                // SAFETY: the pages were idle, so committed and unused, and the book has marked
                // them as taken.
                let purged = unsafe { paging.purge(Addr::new(run.start), run.len()) };
                let mut book = self.book.lock();
                if purged {
                    book.set_committed(&run, false);
                }
                book.put_back(run.clone());
                // A segment that this step found in use may have emptied meanwhile.
                if purged && book.segment_at(run.start).committed == 0 {
                    sweep.cursor = run.start;
                }
                self.unlock(book);
                Some(if purged { run.len() } else { 0 })
            }
        }
    }

    /// Hands a segment that is not in the book, and has no live block, to the inner source.
    pub(super) fn return_segment(&self, segment: Segment) {
        let start = Addr::new(segment.start);
        // SAFETY: `obtain_segment` got exactly this range in the same way, and it is unused.
        unsafe {
            match self.inner.paging() {
                Some(paging) => paging.unreserve(start, segment.size, segment.committed),
                None => self.inner.release(Block::new(start, segment.size)),
            }
        }
        free_table(segment.pages, &self.inner);
    }
}

impl Sweep {
    /// Looks at one segment, and takes out of the book whatever the step gives back.
    fn next_step(&mut self, book: &mut Book) -> Option<Step> {
        let index = book.index_of(self.cursor);
        let segment = book.segments().get(index).filter(|_| self.wanted != 0)?;
        let span = segment.span();
        if segment.is_idle
            && (segment.is_aged || !self.only_aged)
            && (segment.committed <= self.wanted || !segment.is_paged())
        {
            self.cursor = span.end;
            return Some(Step::Return(book.detach(index)));
        }
        let mask = self.unit - 1;
        let most = (self.wanted.min(LARGEST_STEP) + mask) & !mask;
        let mut from = self.cursor.max(span.start);
        while let Some(run) = segment.first_run(segment.pages_within(&(from..span.end)), |group| {
            if self.only_aged { group.aged } else { group.idle }
        }) {
            from = run.end;
            let start = (run.start + mask) & !mask;
            let run = start..(run.end & !mask).min(start + most);
            if !run.is_empty() {
                self.cursor = run.end;
                book.take(book.ranges.containing(run.start)?, &run);
                return Some(Step::Purge(run));
            }
        }
        self.cursor = span.end;
        Some(Step::Skip)
    }
}
