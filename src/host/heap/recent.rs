//! The last large blocks that a thread freed. A thread that wants the same sizes again and again,
//! as for I/O buffers, then writes to nothing that other threads share.

use super::Layers;
use crate::host::geometry::{RECENT_BLOCKS, RECENT_BYTES, UNIT};
use crate::source::{Addr, Block, Host, Source};

/// A block's address, colour included, and the size of the range that it lies in.
#[derive(Clone, Copy)]
pub(super) struct Coloured {
    pub(super) addr: usize,
    pub(super) range_size: usize,
}

impl Coloured {
    pub(super) fn range(self) -> Block<Host> {
        Block::new(Addr::new(self.addr - self.addr % UNIT), self.range_size)
    }
}

pub(super) struct Recent {
    /// The newest is last.
    blocks: [Coloured; RECENT_BLOCKS],
    count: usize,
    bytes: usize,
}

impl Recent {
    pub(super) const fn new() -> Self {
        Self { blocks: [Coloured { addr: 0, range_size: 0 }; RECENT_BLOCKS], count: 0, bytes: 0 }
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Takes the newest block that `fits`.
    #[inline]
    pub(super) fn take(&mut self, fits: impl Fn(Coloured) -> bool) -> Option<Coloured> {
        let index = self.blocks[..self.count].iter().rposition(|&block| fits(block))?;
        Some(self.remove(index))
    }

    /// # Safety
    ///
    /// The block's range is a live block of `layers`, of at most `RECENT_BYTES`, which the caller
    /// gives up.
    #[inline]
    pub(super) unsafe fn push<B: Source<Space = Host>>(
        &mut self,
        block: Coloured,
        layers: &Layers<B>,
    ) {
        while self.count == RECENT_BLOCKS || self.bytes + block.range_size > RECENT_BYTES {
            self.release_oldest(layers);
        }
        self.blocks[self.count] = block;
        self.count += 1;
        self.bytes += block.range_size;
    }

    pub(super) fn release_all<B: Source<Space = Host>>(&mut self, layers: &Layers<B>) {
        while self.count != 0 {
            self.release_oldest(layers);
        }
    }

    fn release_oldest<B: Source<Space = Host>>(&mut self, layers: &Layers<B>) {
        // SAFETY: `push` was given the range, and it has just left the list.
        unsafe { layers.release(self.remove(0).range()) };
    }

    #[inline]
    fn remove(&mut self, index: usize) -> Coloured {
        let block = self.blocks[index];
        self.count -= 1;
        if index != self.count {
            self.blocks.copy_within(index + 1..=self.count, index);
        }
        self.bytes -= block.range_size;
        block
    }
}
