//! Resizing a block without copying it: in place, or by moving its whole segment.

use super::Buffered;
use super::segment::Segment;
use crate::records::{free_table, new_table};
use crate::source::{Addr, AllocError, Paging, Request, Source};
use core::ops::Range;

impl<S: Source> Buffered<S> {
    /// Frees what lies past the first `size` bytes of a live block.
    pub(super) fn shrink(&self, block: Range<usize>, size: usize) {
        if size < block.len() {
            let mut book = self.book.lock();
            book.put_back(block.start + size..block.end);
            book.in_use -= block.len() - size;
            self.unlock(book);
        }
    }

    /// Grows a live block to `size` bytes, and returns where it starts now.
    pub(super) fn enlarge(
        &self,
        block: Range<usize>,
        size: usize,
        request: Request,
    ) -> Result<usize, AllocError> {
        let mut book = self.book.lock();
        let segment = book.segment_at(block.start).span();
        let next = (block.end < segment.end).then(|| book.ranges.containing(block.end)).flatten();
        let reach = next.map_or(block.end, |id| book.ranges.span(id).end);
        let in_place = size <= reach - block.start;
        let mover = self.inner.paging().filter(|paging| {
            (block.start..reach) == segment
                && request.align().max(self.quantum) <= paging.dense_size()
        });
        if !in_place && mover.is_none() {
            return Err(AllocError::Unsupported);
        }

        book.make_room(1, &self.inner)?;
        if let Some(next) = next {
            let added = block.end..if in_place { block.start + size } else { reach };
            book.pieces += 1;
            let result;
            (book, result) = self.occupy(book, next, &added, request.is_dense());
            book.pieces -= 1;
            if let Err(error) = result {
                self.unlock(book);
                return Err(error);
            }
        }
        let Some(paging) = mover.filter(|_| !in_place) else {
            self.unlock(book);
            return Ok(block.start);
        };

        // The block fills its segment now, so no other thread can have a part of it.
        let index = book.index_of(block.start);
        let mut segment = book.detach(index);
        book.absent += 1;
        book.in_use -= segment.size;
        self.unlock(book);
        let result = self.grow_segment(paging, &mut segment, size, request.is_dense());
        let whole = segment.span();
        let mut book = self.book.lock();
        book.absent -= 1;
        book.in_use += segment.size;
        book.attach(segment);
        self.unlock(book);
        self.shrink(whole.clone(), if result.is_ok() { size } else { block.len() });
        result.map(|()| whole.start)
    }

    /// Lengthens a fully committed segment, which is out of the book, to at least `size` bytes.
    fn grow_segment(
        &self,
        paging: &dyn Paging<S::Space>,
        segment: &mut Segment,
        size: usize,
        dense: bool,
    ) -> Result<(), AllocError> {
        // `size` is at most `isize::MAX`, so this does not overflow.
        let size = size.next_multiple_of(paging.dense_size());
        let page_count = size >> segment.page_shift;
        // An absurd size fails here first. Leave it to `allocate` to say that it can never fit.
        let pages =
            new_table(page_count.div_ceil(64), &self.inner).map_err(|error| match error {
                AllocError::Exhausted { .. } => AllocError::Unsupported,
                other => other,
            })?;
        // SAFETY: the segment is one whole reservation, all committed. Its only block belongs to
        // the caller of `resize`, who is not using it.
        match unsafe { paging.grow(Addr::new(segment.start), segment.size, size, dense) } {
            Ok(start) => {
                free_table(core::mem::replace(&mut segment.pages, pages), &self.inner);
                (segment.start, segment.size, segment.committed) = (start.get(), size, size);
                segment.is_exclusive = true;
                segment.update(0..page_count, |group, bits| group.committed = bits);
                Ok(())
            }
            Err(error) => {
                free_table(pages, &self.inner);
                Err(error)
            }
        }
    }
}
