//! The distinct stacks of one run of sampling, and what each has allocated.

use crate::records::AddressMap;
use crate::sys::{Table, Zeroable};

pub(crate) const MOST_FRAMES: usize = 64;
const MOST_STACKS: usize = 1 << 15;

/// A position in the table. Stack 0 has no frames, and takes in those that found no room.
pub(crate) type CallStackId = u32;

#[derive(Clone, Copy)]
pub(crate) struct Stack {
    frames: [usize; MOST_FRAMES],
    depth: usize,
    pub(crate) blocks: f64,
    pub(crate) bytes: f64,
}

impl Default for Stack {
    fn default() -> Self {
        Self { frames: [0; MOST_FRAMES], depth: 0, blocks: 0.0, bytes: 0.0 }
    }
}

impl Stack {
    /// Return addresses, innermost first.
    pub(crate) fn frames(&self) -> &[usize] {
        &self.frames[..self.depth]
    }
}

// SAFETY: every field is made of numbers.
unsafe impl Zeroable for Stack {}
// SAFETY: it is an integer.
unsafe impl Zeroable for CallStackId {}

pub(crate) struct CallStacks {
    /// Zero before the first run.
    pub(crate) run: u32,
    pub(crate) interval: u32,
    /// Samples whose stack or block found no room.
    pub(crate) dropped: u64,
    table: Table<Stack>,
    len: usize,
    by_hash: AddressMap<CallStackId>,
}

impl CallStacks {
    pub(crate) const fn new(run: u32, interval: u32) -> Self {
        Self {
            run,
            interval,
            dropped: 0,
            table: Table::empty(),
            len: 0,
            by_hash: AddressMap::new(),
        }
    }

    pub(crate) fn all(&self) -> &[Stack] {
        &self.table[..self.len]
    }

    /// Adds a sample to the totals of its stack.
    pub(crate) fn count(
        &mut self,
        frames: &[usize],
        size: usize,
        blocks_meant: f64,
    ) -> CallStackId {
        let id = self.find_or_add(frames).unwrap_or_else(|| {
            self.dropped += 1;
            0
        });
        if let Some(stack) = self.table.get_mut(id as usize) {
            stack.blocks += blocks_meant;
            stack.bytes += blocks_meant * size as f64;
        }
        id
    }

    fn find_or_add(&mut self, frames: &[usize]) -> Option<CallStackId> {
        if self.table.is_empty() {
            (self.table, self.len) = (Table::zeroed(MOST_STACKS)?, 1);
        }
        let mix =
            |hash: usize, &frame: &usize| (hash.rotate_left(13) ^ frame).wrapping_mul(0x9E37_79B9);
        // Even, so that it is never the one key that a map cannot store.
        let mut hash = frames.iter().fold(0, mix) & !1;
        while let Some(id) = self.by_hash.get(hash) {
            if self.table[id as usize].frames() == frames {
                return Some(id);
            }
            hash = hash.wrapping_add(2);
        }
        let (id, stack) = (self.len as CallStackId, self.table.get_mut(self.len)?);
        self.by_hash.insert(hash, id).then_some(())?;
        stack.frames[..frames.len()].copy_from_slice(frames);
        (stack.depth, self.len) = (frames.len(), self.len + 1);
        Some(id)
    }

    /// A copy to read, but not to add to.
    pub(crate) fn try_clone(&self) -> Option<Self> {
        let mut table = Table::zeroed(self.len)?;
        table.copy_from_slice(self.all());
        Some(Self { table, by_hash: AddressMap::new(), ..*self })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stacks_past_the_bound_are_summed_and_counted_as_dropped() {
        let mut stacks = CallStacks::new(1, 1);
        for frame in (0..MOST_STACKS + 9).chain([5]) {
            stacks.count(&[frame, 7], 10, 2.0);
        }
        assert_eq!((stacks.dropped, stacks.all().len()), (10, MOST_STACKS));
        assert_eq!((stacks.all()[0].bytes, stacks.all()[6].blocks), (200.0, 4.0));
        assert_eq!(stacks.all()[6].frames(), [5, 7]);
    }
}
