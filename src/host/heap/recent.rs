//! The last large blocks that a thread freed. A thread that wants the same sizes again and again,
//! as for I/O buffers, then takes no lock.

use super::page_map::Entry;
use super::shards::Ranged;
use crate::host::geometry::RECENT_BLOCKS;

#[derive(Clone, Copy)]
struct Kept {
    block: Ranged,
    range_size: usize,
}

pub(super) struct Recent {
    /// The newest is last.
    blocks: [Kept; RECENT_BLOCKS],
    count: usize,
    bytes: usize,
}

impl Recent {
    pub(super) const fn new() -> Self {
        let none = Kept { block: Ranged { addr: 0, entry: Entry::NONE }, range_size: 0 };
        Self { blocks: [none; RECENT_BLOCKS], count: 0, bytes: 0 }
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Takes the newest block whose address and range's size pass `fits`.
    #[inline]
    pub(super) fn take(&mut self, fits: impl Fn(usize, usize) -> bool) -> Option<Ranged> {
        let kept = &self.blocks[..self.count];
        let index = kept.iter().rposition(|kept| fits(kept.block.addr, kept.range_size))?;
        Some(self.remove(index))
    }

    /// Adds a block of at most `most` bytes. The oldest go to `release` until all fit in that.
    #[inline]
    pub(super) fn push(&mut self, block: Ranged, most: usize, mut release: impl FnMut(Ranged)) {
        let range_size = block.entry.range_size();
        while self.count == RECENT_BLOCKS || (self.count != 0 && self.bytes + range_size > most) {
            release(self.remove(0));
        }
        self.blocks[self.count] = Kept { block, range_size };
        self.count += 1;
        self.bytes += range_size;
    }

    pub(super) fn release_all(&mut self, mut release: impl FnMut(Ranged)) {
        while self.count != 0 {
            release(self.remove(self.count - 1));
        }
    }

    #[inline]
    fn remove(&mut self, index: usize) -> Ranged {
        let kept = self.blocks[index];
        self.count -= 1;
        if index != self.count {
            self.blocks.copy_within(index + 1..=self.count, index);
        }
        self.bytes -= kept.range_size;
        kept.block
    }
}
