//! The layer's placement alone, for a caller that gets and returns the segments itself.
//!
//! Nothing here asks the inner source for memory. A segment comes and goes as one live block, which
//! the caller divides and releases. So a part that has no memory behind it can simply stay live.

use super::Buffered;
use super::segment::Segment;
use crate::source::{AllocError, Source};
use core::ops::Range;

impl<S: Source> Buffered<S> {
    /// The best fit for `size` bytes, a multiple of the quantum, unless it would split an idle
    /// segment of more than `largest_to_split` bytes.
    pub(crate) fn take_cached(&self, size: usize, largest_to_split: usize) -> Option<Range<usize>> {
        let mut book = self.lock_with_room(1).ok()?;
        let range = book.ranges.best_fit(size)?;
        let free = book.ranges.span(range);
        if free.len() > largest_to_split && book.segment_at(free.start).is_idle {
            return None;
        }
        let span = free.start..free.start + size;
        book.take(range, &span);
        book.pieces += 1;
        book.in_use += size;
        self.unlock(book);
        Some(span)
    }

    /// Makes `span` a live block, if all of it is free.
    pub(crate) fn take_span(&self, span: &Range<usize>) -> bool {
        let Ok(mut book) = self.lock_with_room(1) else { return false };
        let range = book.ranges.containing(span.start);
        let Some(range) = range.filter(|&id| book.ranges.span(id).end >= span.end) else {
            return false;
        };
        book.take(range, span);
        book.pieces += 1;
        book.in_use += span.len();
        self.unlock(book);
        true
    }

    /// # Safety
    ///
    /// `span` is a live block, and is not used again.
    pub(crate) unsafe fn release_span(&self, span: Range<usize>) {
        // SAFETY: the caller's promise, for one block.
        unsafe { self.release_each(|| [span]) };
    }

    /// The free range that has `addr`.
    pub(crate) fn free_range_at(&self, addr: usize) -> Option<Range<usize>> {
        let book = self.book.lock();
        book.ranges.containing(addr).map(|id| book.ranges.span(id))
    }

    /// Adds a segment, which is `blocks` live blocks side by side.
    pub(crate) fn adopt_segment(
        &self,
        span: &Range<usize>,
        blocks: usize,
    ) -> Result<(), AllocError> {
        let (mut book, start, size) = (self.lock_with_room(blocks)?, span.start, span.len());
        book.attach(Segment { start, size, committed: size, ..Segment::default() });
        book.pieces += blocks;
        book.in_use += size;
        self.unlock(book);
        Ok(())
    }

    /// Forgets a segment that is one live block of the caller's.
    pub(crate) fn disown_segment(&self, span: &Range<usize>) {
        let mut book = self.book.lock();
        let index = book.index_of(span.start);
        book.detach(index);
        book.pieces -= 1;
        book.in_use -= span.len();
        self.unlock(book);
    }

    /// Lets the caller treat one of its live blocks as two.
    pub(crate) fn divide_block(&self) -> Result<(), AllocError> {
        self.lock_with_room(1)?.pieces += 1;
        Ok(())
    }

    /// Lets the caller treat two live blocks that touch, in one segment, as one.
    pub(crate) fn join_blocks(&self) {
        self.book.lock().pieces -= 1;
    }
}
