//! One driver allocation for each buffer. Nothing is reused.

use super::{Cache, Patience, Span};
use crate::device::engine::lane::Lane;
use crate::device::engine::supply::Failures;
use crate::source::AllocError;
use crate::sys::Locked;
use crate::sys::sync::AtomicUsize;
use crate::sys::sync::Ordering::Relaxed;

pub(in crate::device::engine) struct PassThrough {
    /// Blocks that wait for a moment at which the driver can free them without a stall.
    freed: Locked<Vec<Span>>,
    /// Live and freed blocks.
    // ORDERING: Relaxed throughout. It is read only once nobody else has the lane.
    blocks: AtomicUsize,
}

impl PassThrough {
    pub(in crate::device::engine) fn new() -> Self {
        Self { freed: Locked::new(Vec::new()), blocks: AtomicUsize::new(0) }
    }
}

impl Cache for PassThrough {
    fn take(&self, _size: usize, _is_tight: bool) -> Option<Span> {
        None
    }

    fn grow(&self, lane: &Lane, size: usize, failures: &Failures) -> Result<Span, AllocError> {
        lane.store
            .supply()
            .obtain(size, failures)
            .inspect(|_| _ = self.blocks.fetch_add(1, Relaxed))
    }

    unsafe fn release(&self, block: Span) {
        self.freed.lock().push(block);
    }

    /// Even a request does this if the device seems idle, since a sanitizer can report a late use
    /// of a block only once it is freed.
    fn give_back(&self, lane: &Lane, patience: Patience) -> usize {
        let mut freed = std::mem::take(&mut *self.freed.lock());
        if freed.is_empty() || !lane.may_call_free(patience) {
            let mut newer = self.freed.lock();
            freed.append(&mut newer);
            *newer = freed;
            return 0;
        }
        self.blocks.fetch_sub(freed.len(), Relaxed);
        let bytes = freed.iter().map(Span::len).sum();
        // SAFETY: each is one allocation that was released, and its stream has run its work.
        freed.into_iter().for_each(|block| unsafe { lane.store.supply().give_back(block) });
        bytes
    }

    fn list(&self, _spans: &mut Vec<Span>) {}

    fn is_empty(&self) -> bool {
        self.blocks.load(Relaxed) == 0
    }
}
