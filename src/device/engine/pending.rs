//! Freed blocks that another stream's work may still touch.

use super::allocation::Grant;
use super::uses::{Poll, Use};
use crate::sys::Locked;
use crate::sys::sync::AtomicUsize;
use crate::sys::sync::Ordering::Relaxed;
use std::mem;

pub(super) struct Pending {
    blocks: Locked<Vec<(Grant, Vec<Use>)>>,
    /// Locked while blocks are off the list, so that a request does not fail for want of them.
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
        self.bytes.fetch_add(grant.block.len(), Relaxed);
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
        let is_over = |(_, uses): &mut (Grant, Vec<Use>)| {
            uses.retain_mut(|used| !poll.is_over(used));
            uses.is_empty()
        };
        for (grant, _) in blocks.extract_if(.., is_over) {
            self.bytes.fetch_sub(grant.block.len(), Relaxed);
            // SAFETY: every other stream's work on the block has run.
            unsafe { grant.release() };
        }
        // The oldest stay first, as they will be the first to finish.
        self.blocks.lock().splice(..0, blocks);
    }
}
