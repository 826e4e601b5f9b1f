//! The last large blocks that a thread freed. A thread that wants the same sizes again and again,
//! as for I/O buffers, then takes no lock.

use super::page_map::Entry;
use super::shards::Ranged;
use crate::host::geometry::{CACHE_LINE, RECENT_BLOCKS, RECENT_LARGEST};
use core::ops::RangeInclusive;

const _: () = assert!(RECENT_BLOCKS <= 32 && RECENT_LARGEST / CACHE_LINE < i16::MAX as usize);

/// A ring, with gaps where blocks have been taken.
pub(super) struct Recent {
    /// The cache lines that each block has room for, or zero. They lie apart from the blocks, so that
    /// the processor can compare many at once.
    lines: [i16; RECENT_BLOCKS],
    blocks: [Ranged; RECENT_BLOCKS],
    /// A bit for each place that has a block.
    occupied: u32,
    /// The oldest place, which the next block gets.
    next: u32,
    bytes: usize,
}

impl Recent {
    pub(super) const fn new() -> Self {
        let blocks = [Ranged { addr: 0, entry: Entry::NONE }; RECENT_BLOCKS];
        Self { lines: [0; RECENT_BLOCKS], blocks, occupied: 0, next: 0, bytes: 0 }
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Takes the newest block whose room is in `sizes`, if it has this alignment. The least size is
    /// not zero, and not above `RECENT_LARGEST`.
    #[inline]
    pub(super) fn take(&mut self, sizes: RangeInclusive<usize>, align: usize) -> Option<Ranged> {
        let least = sizes.start().div_ceil(CACHE_LINE) as i16;
        let most = (sizes.end().min(&RECENT_LARGEST) / CACHE_LINE) as i16;
        let mut newest = -1;
        for (place, &lines) in (0i16..).zip(&self.lines) {
            let turn = place.wrapping_sub(self.next as i16) & (u32::BITS - 1) as i16;
            newest = newest.max(if (least <= lines) & (lines <= most) { turn } else { -1 });
        }
        let place = self.place_of(u32::try_from(newest).ok()?);
        (self.blocks[place].addr & (align - 1) == 0).then(|| self.remove(place))
    }

    /// Adds a block of at most `most` bytes. The oldest go to `release` until all fit in that.
    #[inline]
    pub(super) fn push(&mut self, block: Ranged, most: usize, mut release: impl FnMut(Ranged)) {
        let (range, place) = (block.range(), self.place_of(0));
        while self.lines[place] != 0 || (self.occupied != 0 && self.bytes + range.len() > most) {
            release(self.remove_oldest());
        }
        self.lines[place] = ((range.end - block.addr) / CACHE_LINE) as i16;
        self.blocks[place] = block;
        self.occupied |= 1 << place;
        self.next = ((place + 1) % RECENT_BLOCKS) as u32;
        self.bytes += range.len();
    }

    pub(super) fn release_all(&mut self, mut release: impl FnMut(Ranged)) {
        while self.occupied != 0 {
            release(self.remove_oldest());
        }
    }

    /// The place that comes so many turns after the oldest.
    #[inline]
    fn place_of(&self, turn: u32) -> usize {
        ((turn + self.next) % u32::BITS) as usize % RECENT_BLOCKS
    }

    #[inline]
    fn remove_oldest(&mut self) -> Ranged {
        self.remove(self.place_of(self.occupied.rotate_right(self.next).trailing_zeros()))
    }

    #[inline]
    fn remove(&mut self, place: usize) -> Ranged {
        self.lines[place] = 0;
        self.occupied &= !(1 << place);
        self.bytes -= self.blocks[place].entry.range_size();
        self.blocks[place]
    }
}
