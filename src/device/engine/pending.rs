//! Work on other streams than a block's own, and the freed blocks that wait for it.

use super::driver::Code;
use super::gpu::Fence;
use super::lane::Grant;
use super::lock::Lock;
use super::queue::Queue;
use crate::sys::sync::AtomicUsize;
use crate::sys::sync::Ordering::Relaxed;
use std::mem;
use std::sync::Arc;

/// One stream's work on a block.
pub(super) struct Use {
    pub(super) queue: Arc<Queue>,
    /// A point after the work, if one has been taken.
    pub(super) end: Option<Arc<Fence>>,
    /// Some of the work was queued by other code, which does not say when it has done so.
    pub(super) unannounced: bool,
}

impl Use {
    pub(super) fn is_on(&self, queue: &Arc<Queue>) -> bool {
        Arc::ptr_eq(&self.queue, queue)
    }

    pub(super) fn fence(&self) -> Result<Arc<Fence>, Code> {
        self.end.clone().map_or_else(|| self.queue.fence(), Ok)
    }
}

/// One look at the uses of buffers that were dropped before it began. It records at most one
/// event on each stream, and stops asking about a stream at its first unfinished use.
struct Poll {
    wait: bool,
    streams: Vec<Progress>,
}

struct Progress {
    queue: Arc<Queue>,
    now: Option<Result<Arc<Fence>, Code>>,
    passed: Option<Arc<Fence>>,
    is_behind: bool,
}

impl Poll {
    /// Whether the work is complete, after waiting for it if the poll waits.
    fn is_over(&mut self, used: &mut Use) -> bool {
        let index = self.streams.iter().position(|it| used.is_on(&it.queue)).unwrap_or_else(|| {
            let queue = Arc::clone(&used.queue);
            self.streams.push(Progress { queue, now: None, passed: None, is_behind: false });
            self.streams.len() - 1
        });
        let stream = &mut self.streams[index];
        if used.end.is_none() {
            let fence = if self.wait { Queue::fence_as_last_resort } else { Queue::fence };
            used.end = stream.now.get_or_insert_with(|| fence(&used.queue)).clone().ok();
        }
        let Some(end) = &used.end else { return false };
        if stream.passed.as_ref().is_some_and(|passed| Arc::ptr_eq(passed, end)) {
            return true;
        }
        let is_over = match self.wait {
            true => end.synchronize().is_ok(),
            false => !stream.is_behind && end.is_passed() == Ok(true),
        };
        match is_over {
            true => stream.passed = Some(Arc::clone(end)),
            false => stream.is_behind = true,
        }
        is_over
    }
}

pub(crate) struct Pending {
    blocks: Lock<Vec<(Grant, Vec<Use>)>>,
    /// Locked while blocks are off the list, so that a request does not fail for want of them.
    collecting: Lock<()>,
    // ORDERING: Relaxed throughout. A waiter sees it through the fences in `Retry`.
    bytes: AtomicUsize,
}

impl Pending {
    pub(super) fn new() -> Self {
        let (blocks, collecting) = (Lock::new(Vec::new()), Lock::new(()));
        Self { blocks, collecting, bytes: AtomicUsize::new(0) }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    pub(super) fn add(&self, grant: Grant, uses: Vec<Use>) {
        self.blocks.with(|blocks| {
            self.bytes.fetch_add(grant.block.len(), Relaxed);
            blocks.push((grant, uses));
        });
    }

    /// Returns to their lanes the blocks whose work is complete, after waiting for it if told to.
    pub(super) fn collect(&self, wait: bool) {
        if wait {
            self.collecting.with(|()| self.collect_alone(wait));
        } else if self.bytes() != 0 {
            self.collecting.try_with(|()| self.collect_alone(wait));
        }
    }

    fn collect_alone(&self, wait: bool) {
        let mut blocks = self.blocks.with(mem::take);
        let mut poll = Poll { wait, streams: Vec::new() };
        let is_over = |(_, uses): &mut (Grant, Vec<Use>)| {
            uses.retain_mut(|used| !poll.is_over(used));
            uses.is_empty()
        };
        for (grant, _) in blocks.extract_if(.., is_over) {
            self.bytes.fetch_sub(grant.block.len(), Relaxed);
            // SAFETY: every other stream's work on the block has run, and the grant ends here.
            unsafe { grant.release() };
        }
        // The oldest stay first, as they will be the first to finish.
        self.blocks.with(|newer| drop(newer.splice(..0, blocks)));
    }
}
