//! The single-threaded records of one stretch of tracking.

use crate::records::AddressMap;
use crate::sys::{Table, Zeroable};

const MOST_BLOCKS: usize = 12 << 20;
const MOST_EVENTS: usize = 1 << 20;

/// A live block that was granted while tracking was on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct TrackedBlock {
    /// Counts from 1, in order of allocation. A resized block gets a new one.
    pub id: u64,
    /// Where it starts.
    pub address: usize,
    /// The bytes asked for.
    pub requested: usize,
    /// The bytes given.
    pub granted: usize,
}

// SAFETY: every field is an integer.
unsafe impl Zeroable for TrackedBlock {}

/// Exact sums over the blocks that were granted since tracking started.
///
/// A resize counts as a free and then an allocation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct TrackedTotals {
    /// Blocks granted.
    pub num_allocs: u64,
    /// How many of them were freed.
    pub num_frees: u64,
    /// The bytes asked for, in all.
    pub total_requested: u64,
    /// The bytes given, in all.
    pub total_granted: u64,
    /// The bytes asked for by the blocks that are live.
    pub live_requested: usize,
    /// The bytes given to the blocks that are live.
    pub live_granted: usize,
    /// The peak of `live_requested`.
    pub peak_requested: usize,
    /// The peak of `live_granted`.
    pub peak_granted: usize,
    /// Blocks that are in no other figure, because 12,582,912 were live or the OS had no memory.
    pub dropped_blocks: u64,
    /// Events that came after the log was full, at 1,048,576.
    pub dropped_events: u64,
}

/// An allocation of `bytes`, or a free.
#[derive(Clone, Copy, Default)]
pub(super) struct Event {
    pub(super) id: u64,
    pub(super) bytes: usize,
}

impl Event {
    /// In place of a size, which no block has.
    pub(super) const FREE: usize = usize::MAX;
}

// SAFETY: every field is an integer.
unsafe impl Zeroable for Event {}

pub(super) struct Books {
    pub(super) live: AddressMap<TrackedBlock>,
    pub(super) totals: TrackedTotals,
    /// Keeps the first events rather than the last, since only a beginning can be replayed.
    log: Table<Event>,
    logged: usize,
}

impl Books {
    pub(super) const fn new() -> Self {
        let totals = TrackedTotals {
            num_allocs: 0,
            num_frees: 0,
            total_requested: 0,
            total_granted: 0,
            live_requested: 0,
            live_granted: 0,
            peak_requested: 0,
            peak_granted: 0,
            dropped_blocks: 0,
            dropped_events: 0,
        };
        Self { live: AddressMap::new(), totals, log: Table::empty(), logged: 0 }
    }

    pub(super) fn with_log() -> Self {
        Self { log: Table::zeroed(MOST_EVENTS).unwrap_or_default(), ..Self::new() }
    }

    pub(super) fn events(&self) -> &[Event] {
        &self.log[..self.logged]
    }

    pub(super) fn add(&mut self, address: usize, requested: usize, granted: usize) {
        let block = TrackedBlock { id: self.totals.num_allocs + 1, address, requested, granted };
        let totals = &mut self.totals;
        if self.live.len() >= MOST_BLOCKS || !self.live.insert(address, block) {
            totals.dropped_blocks += 1;
            return;
        }
        totals.num_allocs += 1;
        totals.total_requested = totals.total_requested.saturating_add(requested as u64);
        totals.total_granted = totals.total_granted.saturating_add(granted as u64);
        totals.live_requested += requested;
        totals.live_granted += granted;
        totals.peak_requested = totals.peak_requested.max(totals.live_requested);
        totals.peak_granted = totals.peak_granted.max(totals.live_granted);
        self.record(Event { id: block.id, bytes: requested });
    }

    /// Counts the free of a block that has been taken out of `live`.
    pub(super) fn count_free(&mut self, block: TrackedBlock) {
        self.totals.num_frees += 1;
        self.totals.live_requested -= block.requested;
        self.totals.live_granted -= block.granted;
        self.record(Event { id: block.id, bytes: Event::FREE });
    }

    fn record(&mut self, event: Event) {
        match self.log.get_mut(self.logged) {
            Some(slot) => (*slot, self.logged) = (event, self.logged + 1),
            None => self.totals.dropped_events += 1,
        }
    }
}
