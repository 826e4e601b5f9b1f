//! For a caller that has more to do before the layer may grow, and that reports on its segments.

use super::Buffered;
use super::book::Book;
use super::tree::NodeId;
use crate::source::{Addr, Block, Source};
use core::ops::Range;

impl<S: Source> Buffered<S> {
    /// The best fit for `size` bytes, unless it needs anything from the inner source or would split
    /// an idle segment of more than `largest_to_split` bytes.
    pub(crate) fn take_cached(
        &self,
        size: usize,
        largest_to_split: usize,
    ) -> Option<Block<S::Space>> {
        let size = self.granted_size(size)?;
        let mut book = self.book.lock();
        let range = book.ranges.best_fit(size)?;
        let start = book.ranges.span(range).start;
        let span = start..start + size;
        let lacks_pages = self.inner.paging().is_some()
            && book.segment_at(start).first_uncommitted(&span).is_some();
        if lacks_pages || book.idle_segment_over(range, largest_to_split).is_some() {
            return None;
        }
        book.make_room(1, &self.inner).ok()?;
        book.take(range, &span);
        book.pieces += 1;
        book.in_use += size;
        self.unlock(book);
        Some(Block::new(Addr::new(start), size))
    }

    /// Gives back idle segments until the best fit for `size` bytes is not one of more than
    /// `largest_to_split` bytes.
    pub(crate) fn give_back_loose_fits(&self, size: usize, largest_to_split: usize) {
        loop {
            let _alone = self.sweeping.lock();
            let mut book = self.book.lock();
            let range = self.granted_size(size).and_then(|size| book.ranges.best_fit(size));
            let loose = range.and_then(|range| book.idle_segment_over(range, largest_to_split));
            let Some(index) = loose else { return };
            let segment = book.detach(index);
            self.unlock(book);
            self.return_segment(segment);
        }
    }

    /// Visits each segment or, with paging, each run of committed pages. The layer is locked.
    pub(crate) fn for_each_held(&self, mut visit: impl FnMut(Range<usize>)) {
        for segment in self.book.lock().segments() {
            if !segment.is_paged() {
                visit(segment.span());
            }
            let mut rest = segment.span();
            while let Some(run) =
                segment.first_run(segment.pages_touching(&rest), |it| it.committed)
            {
                rest.start = run.end;
                visit(run);
            }
        }
    }
}

impl Book {
    /// The position of the unpaged segment that `range` covers, if it has more than `bytes`.
    fn idle_segment_over(&self, range: NodeId, bytes: usize) -> Option<usize> {
        let span = Some(self.ranges.span(range)).filter(|span| span.len() > bytes)?;
        let index = self.index_of(span.start);
        let segment = &self.segments()[index];
        (segment.is_idle && !segment.is_paged()).then_some(index)
    }
}
