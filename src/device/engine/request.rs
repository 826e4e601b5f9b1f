//! A request's way: its lane's pool, then its caches, and then the driver.

use super::allocation::Allocation;
use super::backend::backend_error;
use super::cache::Tier;
use super::driver::Code;
use super::lane::Lane;
use super::ledger::Holder;
use super::miss::Miss;
use super::queue::{Capturer, Queue};
use super::store::Store;
use crate::layer::Refusal;
use std::sync::Arc;
use std::time::Duration;

fn refused(code: Code) -> Refusal {
    Refusal { error: backend_error(code), waited: Duration::ZERO }
}

/// Asks for `size` bytes, for use on the stream of `lane`, which is the calling thread's.
#[derive(Clone, Copy)]
pub(crate) struct LaneRequest<'a> {
    pub(crate) store: &'static Store,
    pub(crate) lane: &'a Arc<Lane>,
    pub(crate) size: usize,
    pub(crate) holder: &'a Holder,
    /// False if the caller knows that nobody is capturing the stream.
    pub(crate) may_be_captured: bool,
}

impl LaneRequest<'_> {
    pub(crate) fn serve(self) -> Result<Allocation, Refusal> {
        let capturer = self.capturer().map_err(refused)?;
        self.serve_from_pool(capturer).map_or_else(|| self.serve_after_pool(capturer), Ok)
    }

    /// The first step of `serve`. It can take a driver call, so the later steps share its answer.
    #[inline]
    pub(crate) fn capturer(self) -> Result<Capturer, Code> {
        self.store.gpu.health()?;
        match &self.lane.queue {
            Some(queue) if self.may_be_captured && self.size != 0 => queue.capturer(),
            _ => Ok(Capturer::Nobody),
        }
    }

    /// Tries only the lane's pool.
    #[inline]
    pub(crate) fn serve_from_pool(self, capturer: Capturer) -> Option<Allocation> {
        let Self { store, lane, size, holder, .. } = self;
        if size == 0 || capturer != Capturer::Nobody {
            return None;
        }
        let granted = store.granted_size(size)?;
        let (start, slot) = lane.reissue((granted, size), holder)?;
        let block = start..start + granted;
        let grant = store.shared.grant_entered(lane, Tier::of(granted), block, size, slot);
        Some(Allocation::new(store, Some(grant)))
    }

    /// For a request that the pool did not serve.
    pub(crate) fn serve_after_pool(self, capturer: Capturer) -> Result<Allocation, Refusal> {
        let Self { store, lane, size, holder, .. } = self;
        match (capturer, &lane.queue) {
            _ if size == 0 => Ok(Allocation::new(store, None)),
            (Capturer::Nobody, _) => allocate_from_caches(store, lane, size, holder),
            (Capturer::Heap, Some(queue)) => allocate_in_capture(store, queue, size, holder),
            _ => Err(refused(Code::CAPTURING)),
        }
    }
}

#[cold]
fn allocate_in_capture(
    store: &'static Store,
    queue: &Arc<Queue>,
    size: usize,
    holder: &Holder,
) -> Result<Allocation, Refusal> {
    let scope = store.captures.of(queue).ok_or(refused(Code::CAPTURING))?;
    let allocation = allocate_from_caches(store, &scope.lane, size, holder)?;
    allocation.join_capture(&scope).map_err(refused)?;
    Ok(allocation)
}

fn allocate_from_caches(
    store: &'static Store,
    lane: &Arc<Lane>,
    size: usize,
    holder: &Holder,
) -> Result<Allocation, Refusal> {
    let tier = Tier::of(size);
    if tier == Tier::Large && !lane.ledger.may_temporaries_stay() {
        lane.flush_pool(tier);
    }
    let take = |granted| {
        let take = || lane.caches.of(tier).take(granted, store.supply().is_tight_with(0));
        // The pool may be all that is in the way, and a miss takes locks that lanes share.
        take().or_else(|| {
            lane.flush_pool(tier);
            take()
        })
    };
    // What is freed while others wait is theirs first.
    let may_take = |_: &usize| store.shared.retry.waiting_bytes() == 0;
    let Some(block) = store.granted_size(size).filter(may_take).and_then(take) else {
        return Miss { store, lane, size, holder }.serve();
    };
    let grant = store.shared.grant(lane, tier, block, size, holder);
    store.shared.note_large_change(lane, tier);
    store.free_headroom_if_due();
    Ok(Allocation::new(store, Some(grant)))
}
