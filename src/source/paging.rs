//! Address ranges that are reserved first and backed with memory page by page.

use super::{Addr, AllocError};
use core::ops::Range;

/// The paged side of a [`Source`](super::Source): OS mappings, or a GPU's virtual memory.
///
/// A *reservation* is address space. Only its committed pages are usable, and only they are held.
///
/// # Safety
///
/// Reservations must not overlap each other or any block, and must be aligned to `dense_size`.
/// A committed page must stay usable, with its contents, until it is purged or unreserved. The
/// sizes never change, and no method may unwind.
pub unsafe trait Paging<M> {
    /// The power of two in which memory is committed and purged.
    fn page_size(&self) -> usize;

    /// The power of two, at least a page, in which densely used memory is best committed.
    /// Reservations are multiples of it.
    fn dense_size(&self) -> usize {
        self.page_size()
    }

    /// Whether a newly committed page reads as zero.
    fn commits_zeroed(&self) -> bool {
        false
    }

    /// Reserves `size` bytes, a multiple of `dense_size`, with no page committed.
    fn reserve(&self, size: usize) -> Result<Addr<M>, AllocError>;

    /// Ends a reservation, and frees the `committed` bytes that it still has.
    ///
    /// # Safety
    ///
    /// `start` and `size` are those of a reservation, which is not used again.
    unsafe fn unreserve(&self, start: Addr<M>, size: usize, committed: usize);

    /// Makes pages usable: all of them, or on an error none. `dense` says that all will be used.
    ///
    /// # Safety
    ///
    /// The range is whole pages of one reservation, none of them committed.
    unsafe fn commit(&self, start: Addr<M>, size: usize, dense: bool) -> Result<(), AllocError>;

    /// Hints that a stretch of `dense_size` bytes, committed in parts, will now all be used.
    ///
    /// # Safety
    ///
    /// The stretch is aligned, in one reservation, and stays committed during the call.
    unsafe fn make_dense(&self, start: Addr<M>) {
        let _ = start;
    }

    /// Frees pages. On `false` they all stay committed, with unknown contents.
    ///
    /// # Safety
    ///
    /// The range is whole committed pages of one reservation, and nothing uses them.
    unsafe fn purge(&self, start: Addr<M>, size: usize) -> bool;

    /// Lengthens a reservation and commits the added pages. It may move, with its contents.
    /// On an error nothing has changed.
    ///
    /// # Safety
    ///
    /// `start` and `size` are those of a fully committed reservation that nothing is using now.
    /// `new_size` is a larger multiple of `dense_size`.
    unsafe fn grow(
        &self,
        start: Addr<M>,
        size: usize,
        new_size: usize,
        dense: bool,
    ) -> Result<Addr<M>, AllocError> {
        let _ = (start, size, new_size, dense);
        Err(AllocError::Unsupported)
    }

    /// Hints that a reservation has many holes, so that no part of it is worth treating as dense.
    ///
    /// # Safety
    ///
    /// `start` and `size` are those of a reservation.
    #[doc(hidden)]
    unsafe fn make_sparse(&self, start: Addr<M>, size: usize) {
        let _ = (start, size);
    }

    /// Commits `new_size` bytes at `to` and moves the `size` bytes at `from` there, purging each
    /// whole page of those as it goes. So it needs room only for the difference. On an error
    /// nothing has changed.
    ///
    /// # Safety
    ///
    /// The old bytes are committed, and nothing is using them. The new ones are at least as many,
    /// and are whole pages of one reservation, none of them committed.
    #[doc(hidden)]
    unsafe fn transfer(
        &self,
        from: Addr<M>,
        size: usize,
        to: Addr<M>,
        new_size: usize,
    ) -> Result<(), AllocError> {
        let _ = (from, size, to, new_size);
        Err(AllocError::Unsupported)
    }
}

/// The pages of `page_size` bytes that lie wholly in a range. Empty if there is none.
pub(crate) fn whole_pages(start: usize, size: usize, page_size: usize) -> Range<usize> {
    let first = start.next_multiple_of(page_size);
    first..((start + size) & !(page_size - 1)).max(first)
}
