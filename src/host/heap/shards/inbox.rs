//! Large blocks that threads of other shards have freed, on their way back to a shard's buffer.
//!
//! Leaving a block here costs one exchange, where the buffer would cost a lock that its own thread
//! needs and the cache lines of its records.
//!
//! # Invariants
//!
//! 1. It is a chain through the page map: each block's entry has its size and the next block.
//! 2. Blocks are added one by one and taken all at once, so a stale head cannot mislead.
//!
//! # Progress
//!
//! Lock-free.

use crate::host::geometry::{INBOX_BYTES, UNIT};
use crate::host::heap::page_map::{Entry, PageMap, Place};
use crate::sys::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sys::sync::{AtomicU64, const_fn};
use core::ops::Range;

/// A link has a unit's number above this many bits, which count units.
const COUNT_BITS: u32 = 14;
const _: () = assert!(INBOX_BYTES / UNIT < 1 << COUNT_BITS);

fn link(start: usize, bytes: usize) -> u64 {
    ((start / UNIT) as u64) << COUNT_BITS | (bytes / UNIT) as u64
}

fn parts(link: u64) -> (usize, usize) {
    ((link >> COUNT_BITS) as usize * UNIT, link as usize % (1 << COUNT_BITS) * UNIT)
}

/// The link to the newest block, with the bytes of all of them. Zero while there is none.
pub(super) struct Inbox(AtomicU64);

impl Inbox {
    const_fn! {
        pub(super) fn new() -> Self {
            Self(AtomicU64::new(0))
        }
    }

    #[inline]
    pub(super) fn bytes(&self) -> usize {
        // ORDERING: Relaxed. Only a figure.
        parts(self.0.load(Relaxed)).1
    }

    /// Adds a free range whose entry is at `place`, unless that would overfill the inbox.
    #[inline]
    pub(super) fn add(&self, range: &Range<usize>, place: Place<'_>) -> bool {
        // ORDERING: Relaxed. The exchange checks it.
        let mut head = self.0.load(Relaxed);
        loop {
            let (next, bytes) = parts(head);
            if range.len() > INBOX_BYTES - bytes {
                return false;
            }
            place.set(Entry::unused(0, link(next, range.len())));
            // ORDERING: Release pairs with the Acquire in `take_all`, and hands over the block and
            // its entry. Model: `shards::remote_free_against_reuse`.
            let new_head = link(range.start, bytes + range.len());
            match self.0.compare_exchange_weak(head, new_head, Release, Relaxed) {
                Ok(_) => return true,
                Err(now) => head = now,
            }
        }
    }

    /// Takes every range. Each one's entry is cleared as it is yielded.
    pub(super) fn take_all<'a>(
        &self,
        map: &'a PageMap,
    ) -> impl Iterator<Item = Range<usize>> + use<'a> {
        // ORDERING: Acquire pairs with the Release in `add`. Every write of the head is an
        // exchange, so it reaches the older blocks too.
        let (mut next, _) = parts(self.0.swap(0, Acquire));
        core::iter::from_fn(move || {
            let start = Some(next).filter(|&start| start != 0)?;
            let place = map.place(start)?;
            let size;
            (next, size) = parts(place.get().rest());
            place.set(Entry::NONE);
            Some(start..start + size)
        })
    }
}
