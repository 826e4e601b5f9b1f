//! Large blocks and the memory for slabs: taking them from the shards and giving them back, with
//! the page map kept right.
//!
//! A large block may start a little way into its first unit: its *colour*. Its *range* is the whole
//! units that the buffer knows.

use super::borrow::{Obtained, Wanted};
use super::{Shard, Shards};
use crate::host::geometry::{CACHE_LINE, COARSEST_STEP, UNIT};
use crate::host::heap::page_map::{Entry, SpareLevels};
use crate::source::{Addr, AllocError, Block, Host, Request, Source};
use core::ops::Range;

/// A large block, with what it takes to give it back.
#[derive(Clone, Copy)]
pub(in crate::host::heap) struct Ranged {
    /// Colour included.
    pub(in crate::host::heap) addr: usize,
    pub(in crate::host::heap) entry: Entry,
}

impl Ranged {
    #[inline]
    pub(in crate::host::heap) fn range(self) -> Range<usize> {
        let start = self.addr - self.addr % UNIT;
        start..start + self.entry.range_size()
    }
}

/// With fewer sizes, freed ranges fit new blocks more often, and blocks start on pages that earlier
/// ones have touched. That saves page faults where only the first part of a buffer is used.
#[inline]
fn rounded(size: usize) -> usize {
    let mask = (1 << (size / 32).clamp(UNIT, COARSEST_STEP).ilog2()) - 1;
    size.checked_add(mask).map_or(size, |padded| padded & !mask)
}

/// Blocks that all started on a page would fight over the same few cache lines when a program walks
/// them side by side, as it does with columns. The address decides, so that a block starts on a line
/// that earlier ones there have brought into the processor's cache.
#[inline]
fn colour_at(start: usize, slack: usize) -> usize {
    let mixed = ((start / UNIT) as u32).wrapping_mul(0x9E37_79B9) >> (u32::BITS - UNIT.ilog2());
    let room = 1 << (slack + CACHE_LINE).min(UNIT).ilog2();
    mixed as usize & (room - CACHE_LINE)
}

impl<B: Source<Space = Host>> Shards<B> {
    /// A large block of the request's size. Its range has at least `padding` more, for the colour.
    #[inline]
    pub(in crate::host::heap) fn allocate_large(
        &self,
        own: &Shard<B>,
        request: Request,
        padding: usize,
        is_dense: &dyn Fn() -> bool,
    ) -> Result<Block<Host>, AllocError> {
        let size = request.size();
        let wanted = Wanted {
            request: request.with_size(rounded(size).max(size.saturating_add(padding))),
            most: 1,
            is_dense,
        };
        let (range, shard) = match self.take_cached(own, wanted) {
            Some(found) => found,
            None => self.borrow_or_grow(own, wanted)?,
        };
        match self.with_room_for_records(|| self.map.add(range.addr.get(), self.limited)) {
            Ok(place) => place.set(Entry::large(shard.number, size, range.size)),
            Err(error) => {
                // SAFETY: the range is new, and nobody has seen it.
                unsafe { shard.buffered.release(range) };
                return Err(error);
            }
        }
        let colour = colour_at(range.addr.get(), range.size - size) & !(request.align() - 1);
        let dirty = range.dirty.saturating_sub(colour).min(size);
        Ok(Block { addr: range.addr.offset(colour), size, dirty })
    }

    /// `None` unless `addr` is in the first unit of a large block.
    #[inline]
    pub(in crate::host::heap) fn find_large(&self, addr: usize) -> Option<Ranged> {
        let entry = self.map.get(addr);
        entry.large_size().map(|_| Ranged { addr, entry })
    }

    /// Frees a block for a thread of the shard `own`.
    ///
    /// # Safety
    ///
    /// The block is live, and is not used again.
    #[inline]
    pub(in crate::host::heap) unsafe fn release_large(&self, own: usize, block: Ranged) {
        let (range, number) = (block.range(), block.entry.shard());
        let (Some(shard), Some(place)) = (self.get(number), self.map.place(block.addr)) else {
            return;
        };
        if number != own {
            if shard.inbox.add(&range, place) {
                return;
            }
            // Its own threads are not allocating, or they would have emptied it.
            self.empty_inbox(shard);
        }
        place.set(Entry::NONE);
        // SAFETY: the range is the one that this buffer granted, and the caller gives it up.
        unsafe { shard.buffered.release_each(|| [range]) };
    }

    /// Gives a block the request's size without room for a copy, and returns its address. With
    /// `by_transfer` it is copied page by page.
    ///
    /// # Safety
    ///
    /// The block is live, has the request's alignment, and is not in use during the call. After a
    /// success only the new address is. A transfer is for a size beyond the block's range.
    pub(in crate::host::heap) unsafe fn resize_large(
        &self,
        block: Ranged,
        request: Request,
        by_transfer: bool,
    ) -> Result<usize, AllocError> {
        let (size, colour) = (request.size(), block.addr % UNIT);
        let found = self.get(block.entry.shard()).zip(self.map.place(block.addr));
        let (shard, old_place) = found.ok_or(AllocError::Unsupported)?;
        let old = Block::new(Addr::new(block.range().start), block.range().len());
        let request = request.with_size(size.saturating_add(colour));
        // A move cannot be undone, so the map must be able to take any address. And the old address
        // may be another thread's before the call returns, so its entry goes first.
        let mut spare = SpareLevels::default();
        let mut before_move = || {
            self.with_room_for_records(|| spare.fill(self.limited)).map_err(|error| match error {
                // A copy may still work.
                AllocError::Exhausted { .. } => AllocError::Unsupported,
                other => other,
            })
        };
        // SAFETY: the range is the one that this buffer granted, and the caller vouches for the rest.
        let mut attempt = || unsafe {
            self.empty_inbox(shard);
            match by_transfer {
                true => before_move().and_then(|()| shard.buffered.transfer(old, request)),
                false => shard.buffered.resize_after(old, request, &mut before_move),
            }
        };
        old_place.set(Entry::NONE);
        let growth = request.size().saturating_sub(old.size);
        let result =
            attempt().or_else(|error| self.with_help_of_others(shard, growth, error, attempt));
        match result {
            Ok(new) => {
                let place = self.map.add_from(new.addr.get(), &mut spare);
                place.inspect(|place| place.set(Entry::large(shard.number, size, new.size)));
            }
            Err(_) => old_place.set(block.entry),
        }
        spare.free(self.limited);
        result.map(|new| new.addr.get() + colour)
    }

    /// Memory for slabs that `own` has committed.
    #[inline]
    pub(in crate::host::heap) fn take_cached_slabs(
        &self,
        own: &Shard<B>,
        wanted: Wanted<'_>,
    ) -> Option<Result<Range<usize>, AllocError>> {
        self.take_cached(own, wanted).map(|run| self.enter_slabs(run, wanted.request.size()))
    }

    /// Memory for slabs that is borrowed or new.
    pub(in crate::host::heap) fn obtain_slabs(
        &self,
        own: &Shard<B>,
        wanted: Wanted<'_>,
    ) -> Result<Range<usize>, AllocError> {
        self.enter_slabs(self.borrow_or_grow(own, wanted)?, wanted.request.size())
    }

    /// Notes in the map where a run of slabs of `size` bytes is from.
    fn enter_slabs(
        &self,
        (run, shard): Obtained<'_, B>,
        size: usize,
    ) -> Result<Range<usize>, AllocError> {
        let run = run.addr.get()..run.addr.get() + run.size;
        let add = |addr| self.map.add(addr, self.limited);
        if let Err(error) =
            self.with_room_for_records(|| add(run.start).and_then(|_| add(run.end - 1)))
        {
            // SAFETY: the slabs are new, and nobody has seen them.
            unsafe {
                shard.buffered.release_each(|| run.step_by(size).map(|start| start..start + size))
            };
            return Err(error);
        }
        for start in run.clone().step_by(size) {
            self.map.fill(start, UNIT, Entry::unused(shard.number, 0));
        }
        Ok(run)
    }

    /// # Safety
    ///
    /// Each is the start of memory for a slab of `size` bytes, which the caller gives up.
    pub(in crate::host::heap) unsafe fn release_slabs(
        &self,
        mut starts: &mut [usize],
        size: usize,
    ) {
        starts.sort_unstable();
        while let Some(&first) = starts.first() {
            let number = self.map.get(first).shard();
            let count =
                starts.iter().take_while(|&&start| self.map.get(start).shard() == number).count();
            let same;
            (same, starts) = starts.split_at_mut(count);
            same.iter().for_each(|&start| self.map.fill(start, size, Entry::NONE));
            // SAFETY: the map says that this buffer granted them, each as a block of this size.
            self.get(number).inspect(|shard| unsafe { shard.buffered.release_all(same, size) });
        }
    }
}
