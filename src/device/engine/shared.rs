//! What all the lanes of a store write to as they hand blocks out and take them back.

use super::cache::{Span, Tier};
use super::lane::{Grant, Lane};
use super::ledger::Holder;
use super::pending::{Pending, Use};
use super::supply::Supply;
use crate::accounts::Timeline;
use crate::device::balances::Balances;
use crate::layer::{Retry, Tracker};
use crate::stats::Stats;
use crate::sys::sync::AtomicU64;
use crate::sys::sync::Ordering::Relaxed;
use crossbeam_utils::CachePadded;
use std::sync::Arc;
use std::time::Duration;

/// How often a lane adds to the timeline when nothing else makes it. That reads the clock and
/// every other lane's count.
const ALLOCATIONS_PER_POINT: u64 = 1024;
/// A lane looks at the listeners' threshold each time that its use moves by this part of the limit.
const WATCHES_PER_LIMIT: usize = 256;

pub(crate) struct Shared {
    pub(crate) retry: Retry<Supply>,
    pub(crate) pending: CachePadded<Pending>,
    pub(crate) balances: Balances,
    /// Requests that a budget refused, which `retry` never saw.
    // ORDERING: Relaxed throughout. Only reports read it.
    refusals: CachePadded<AtomicU64>,
    pub(crate) tracker: Tracker,
    pub(crate) timeline: CachePadded<Timeline>,
}

impl Shared {
    pub(super) fn new(supply: Supply, wait: Duration) -> Self {
        Self {
            retry: Retry::new(supply, wait),
            pending: CachePadded::new(Pending::new()),
            balances: Balances::default(),
            refusals: CachePadded::new(AtomicU64::new(0)),
            tracker: Tracker::new(|_| ()),
            timeline: CachePadded::new(Timeline::new()),
        }
    }

    #[inline]
    pub(super) fn supply(&self) -> &Supply {
        self.retry.inner()
    }

    /// Enters a block that has just come from a cache of `lane`.
    pub(super) fn grant(
        &self,
        lane: &Arc<Lane>,
        tier: Tier,
        block: Span,
        requested: usize,
        holder: &Holder,
    ) -> Grant {
        let slot = lane.ledger.add(block.clone(), requested, holder);
        self.grant_entered(lane, tier, block, requested, slot)
    }

    /// Like `grant`, for a block that has its `slot` in the ledger already.
    #[inline(always)]
    pub(super) fn grant_entered(
        &self,
        lane: &Arc<Lane>,
        tier: Tier,
        block: Span,
        requested: usize,
        slot: usize,
    ) -> Grant {
        self.tracker.note_grant(block.start, requested, block.len());
        let (account, supply) = (lane.account(), self.supply());
        let is_due = supply.totals.note_growth(account)
            || account.lifetime_allocs().is_multiple_of(ALLOCATIONS_PER_POINT);
        if is_due {
            self.note_use();
        }
        // ORDERING: Relaxed. It only says when to look.
        let drift = account.in_use().abs_diff(account.watched.load(Relaxed));
        // A large block that comes and goes shows no drift, since a free does not look.
        let drift = drift.max(block.len());
        if is_due || supply.limited.limit().is_some_and(|limit| drift > limit / WATCHES_PER_LIMIT) {
            account.watched.store(account.in_use(), Relaxed);
            self.retry.watch_use();
        }
        Grant { lane: Arc::clone(lane), tier, block, slot, charge: None }
    }

    /// Takes back a block. The grant is borrowed, since to move it out of a buffer is slow.
    ///
    /// # Safety
    ///
    /// Only work on its lane's stream may still touch the block, and the grant is dropped next.
    #[inline]
    pub(super) unsafe fn free(&self, grant: &mut Grant) {
        if grant.charge.is_some() {
            credit(grant);
        }
        self.tracker.note_release(grant.block.start);
        let may_keep = grant.lane.ledger.remove(grant.slot);
        // SAFETY: the caller's promise.
        unsafe {
            if !(may_keep && grant.leave_in_pool()) {
                self.note_large_change(&grant.lane, grant.tier);
                grant.release();
            }
        }
        self.retry.wake_waiters();
    }

    /// Takes back a block that has `uses` on other streams than its lane's.
    pub(super) fn free_after(&self, mut grant: Grant, uses: Vec<Use>) {
        if uses.is_empty() {
            // SAFETY: no other stream has work on the block, and the grant ends here.
            return unsafe { self.free(&mut grant) };
        }
        self.tracker.note_release(grant.block.start);
        credit(&mut grant);
        grant.lane.ledger.remove(grant.slot);
        self.pending.add(grant, uses);
        self.retry.wake_waiters();
    }

    pub(super) fn note_large_change(&self, lane: &Lane, tier: Tier) {
        if tier == Tier::Large && lane.account().timeline_points.take(lane.account().allocs()) {
            self.note_use();
        }
    }

    /// A budget has refused a request.
    pub(crate) fn note_refusal(&self) {
        self.refusals.fetch_add(1, Relaxed);
    }

    #[inline(never)]
    pub(crate) fn note_use(&self) {
        let Supply { totals, limited, .. } = self.supply();
        self.timeline.note(totals.in_use(), limited.held(), limited.limit());
    }

    pub(crate) fn stats(&self) -> Stats {
        let Supply { totals, limited, .. } = self.supply();
        Stats {
            bytes_limit: limited.limit(),
            bytes_held: limited.held(),
            max_bytes_held: limited.peak(),
            num_retries: self.retry.num_retries(),
            num_failures: self.retry.num_failures() + self.refusals.load(Relaxed),
            ..totals.stats()
        }
    }

    pub(crate) fn reset_stats(&self) {
        if !self.supply().gpu.is_forked() {
            self.supply().totals.reset();
            self.supply().limited.reset_peak();
            self.retry.reset_counts();
            self.refusals.store(0, Relaxed);
        }
    }
}

#[inline(never)]
fn credit(grant: &mut Grant) {
    grant.charge = None;
}
