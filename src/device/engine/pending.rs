//! Freed blocks that another stream's work may still touch.

use super::allocation::Grant;
use super::uses::{Poll, Use};
use crate::sys::Locked;
use crate::sys::sync::AtomicUsize;
use crate::sys::sync::Ordering::Relaxed;
use std::mem;

pub(super) struct Pending {
    blocks: Locked<Vec<(Grant, Vec<Use>)>>,
    /// Held while blocks are off the list, so that a request does not fail for want of them.
    collecting: Locked<()>,
    // ORDERING: Relaxed throughout. A waiter sees it through the fences in `Retry`.
    bytes: AtomicUsize,
}

impl Pending {
    pub(super) fn new() -> Self {
        let (blocks, collecting) = (Locked::new(Vec::new()), Locked::new(()));
        Self { blocks, collecting, bytes: AtomicUsize::new(0) }
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    pub(super) fn add(&self, grant: Grant, uses: Vec<Use>) {
        let mut blocks = self.blocks.lock();
        self.bytes.fetch_add(grant.block.size, Relaxed);
        blocks.push((grant, uses));
    }

    /// Returns to their lanes the blocks whose work is complete, after waiting for it if told to.
    pub(super) fn collect(&self, wait: bool) {
        let alone = match wait {
            true => Some(self.collecting.lock()),
            false if self.bytes() == 0 => None,
            false => self.collecting.try_lock(),
        };
        if alone.is_none() {
            return;
        }
        let mut blocks = mem::take(&mut *self.blocks.lock());
        let mut poll = Poll::new(wait);
        blocks.retain_mut(|(grant, uses)| {
            uses.retain_mut(|used| !poll.is_over(used));
            if uses.is_empty() {
                // SAFETY: the grant is dropped next, and every other stream's work on it has run.
                unsafe { grant.lane.release(grant.tier, grant.block) };
                self.bytes.fetch_sub(grant.block.size, Relaxed);
            }
            !uses.is_empty()
        });
        // The oldest stay first, as they will be the first to finish.
        self.blocks.lock().splice(..0, blocks);
    }
}
