//! Growing and shrinking the book's own tables. They are mapped and unmapped outside its lock.

use super::Buffered;
use super::book::Book;
use super::tree::{Node, NodeId};
use crate::records::{free_table, new_roomy_table};
use crate::source::{AllocError, Source};
use crate::sys::Guard;

impl<S: Source> Buffered<S> {
    /// Locks the book, with room in it for `pieces` more pieces and one more segment.
    #[inline]
    pub(super) fn lock_with_room(&self, pieces: usize) -> Result<Guard<'_, Book>, AllocError> {
        loop {
            let book = self.book.lock();
            let [segments, ranges] = book.needs(pieces);
            let lacks_segments = !book.has_room_for_segments(segments);
            if !lacks_segments && book.ranges.has_room_for(ranges) {
                return Ok(book);
            }
            drop(book);
            if lacks_segments { self.grow_segments(segments)? } else { self.grow_ranges(ranges)? }
        }
    }

    #[cold]
    fn grow_segments(&self, count: usize) -> Result<(), AllocError> {
        let larger = new_roomy_table(count, &self.inner)?;
        let old = self.book.lock().move_segments_to(larger);
        free_table(old, &self.inner);
        Ok(())
    }

    #[cold]
    fn grow_ranges(&self, count: usize) -> Result<(), AllocError> {
        if count >= NodeId::MAX as usize / 2 {
            return Err(AllocError::Exhausted { requested: size_of::<Node>() });
        }
        let larger = new_roomy_table(count + 1, &self.inner)?;
        let old = self.book.lock().ranges.move_to(larger);
        free_table(old, &self.inner);
        Ok(())
    }

    /// Frees the room that a past peak of pieces has left.
    pub(super) fn shrink_tables(&self) {
        let book = self.book.lock();
        let [_, count] = book.needs(0);
        if !book.ranges.is_oversized_for(count) {
            return;
        }
        drop(book);
        let Ok(mut table) = new_roomy_table(2 * count, &self.inner) else { return };
        let mut book = self.book.lock();
        if book.needs(0)[1] < table.len() {
            table = book.ranges.rebuild_in(table);
        }
        drop(book);
        free_table(table, &self.inner);
    }
}
