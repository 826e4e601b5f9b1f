//! The distinct stacks of one run of sampling, and what each has allocated.

use crate::records::AddressMap;
use crate::sys::{Table, Zeroable};

pub(crate) const MOST_FRAMES: usize = 128;
const MOST_STACKS: usize = 1 << 15;
const MOST_FRAMES_IN_ALL: usize = 1 << 21;

/// A position in the table. Stack 0 has no frames, and takes in those that found no room.
pub(crate) type CallStackId = u32;

#[derive(Clone, Copy, Default)]
pub(crate) struct Stack {
    /// Where its frames are among those of all stacks.
    start: u32,
    end: u32,
    pub(crate) blocks: f64,
    pub(crate) bytes: f64,
}

// SAFETY: every field is made of numbers.
unsafe impl Zeroable for Stack {}
// SAFETY: it is an integer.
unsafe impl Zeroable for CallStackId {}

#[derive(Clone, Copy, Default)]
struct ReturnAddress(usize);

// SAFETY: it is an integer.
unsafe impl Zeroable for ReturnAddress {}

pub(crate) struct CallStacks {
    /// Zero before the first run.
    pub(crate) run: u32,
    pub(crate) interval: u32,
    /// Samples whose stack or block found no room.
    pub(crate) dropped: u64,
    table: Table<Stack>,
    len: usize,
    frames: Table<ReturnAddress>,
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
            frames: Table::empty(),
            by_hash: AddressMap::new(),
        }
    }

    pub(crate) fn all(&self) -> &[Stack] {
        &self.table[..self.len]
    }

    /// Return addresses, innermost first.
    pub(crate) fn frames_of(&self, id: CallStackId) -> impl Iterator<Item = usize> {
        let Stack { start, end, .. } = self.table.get(id as usize).copied().unwrap_or_default();
        self.frames[start as usize..end as usize].iter().map(|address| address.0)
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
            self.frames = Table::zeroed(MOST_FRAMES_IN_ALL)?;
            (self.table, self.len) = (Table::zeroed(MOST_STACKS)?, 1);
        }
        let mix =
            |hash: usize, &frame: &usize| (hash.rotate_left(13) ^ frame).wrapping_mul(0x9E37_79B9);
        // Even, so that it is never the one key that a map cannot store.
        let mut hash = frames.iter().fold(0, mix) & !1;
        while let Some(id) = self.by_hash.get(hash) {
            if self.frames_of(id).eq(frames.iter().copied()) {
                return Some(id);
            }
            hash = hash.wrapping_add(2);
        }
        let (id, start) = (self.len as CallStackId, self.table[self.len - 1].end);
        let stack = self.table.get_mut(self.len)?;
        let room = self.frames[start as usize..].get_mut(..frames.len())?;
        self.by_hash.insert(hash, id).then_some(())?;
        room.iter_mut().zip(frames).for_each(|(kept, &frame)| kept.0 = frame);
        (stack.start, stack.end, self.len) = (start, start + frames.len() as u32, self.len + 1);
        Some(id)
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
        assert!(stacks.frames_of(6).eq([5, 7]));
    }

    #[test]
    fn deep_stacks_are_dropped_once_their_frames_find_no_room() {
        let (mut stacks, fitting) = (CallStacks::new(1, 1), MOST_FRAMES_IN_ALL / MOST_FRAMES);
        (0..fitting + 3).for_each(|frame| _ = stacks.count(&[frame; MOST_FRAMES], 10, 1.0));
        assert_eq!((stacks.dropped, stacks.all().len()), (3, fitting + 1));
        assert!(stacks.frames_of(fitting as CallStackId).eq([fitting - 1; MOST_FRAMES]));
    }
}
