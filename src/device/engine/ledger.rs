//! Who has which block, and the counts that follow from it.

use super::allocation::Grant;
use super::lane::Lane;
use super::shelf::Shelf;
use crate::layer::Locked;
use crate::stats::Stats;
use crate::sys::sync::Ordering::Relaxed;
use crate::sys::sync::{AtomicU64, AtomicUsize};
use std::fmt;
use std::panic::Location;
use std::sync::Arc;

/// Who has a buffer.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Holder {
    Site(&'static Location<'static>),
    Tag(Arc<str>),
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Site(site) => write!(f, "{}:{}", site.file(), site.line()),
            Self::Tag(tag) => f.write_str(tag),
        }
    }
}

/// A block that is in use.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub(crate) start: usize,
    pub(crate) size: usize,
    pub(crate) requested: usize,
    pub(crate) holder: Holder,
}

#[derive(Default)]
struct Slots {
    entries: Vec<Option<Entry>>,
    vacant: Vec<usize>,
    shelf: Shelf,
}

pub(crate) struct Ledger {
    slots: Locked<Slots>,
    // ORDERING: Relaxed throughout. The counts are written under the lock, and are atomic only so
    // that reading them needs none.
    allocs: AtomicU64,
    in_use: AtomicUsize,
    max_in_use: AtomicUsize,
    max_size: AtomicUsize,
}

impl Ledger {
    pub(super) fn new() -> Self {
        Self {
            slots: Locked::new(Slots::default()),
            allocs: AtomicU64::new(0),
            in_use: AtomicUsize::new(0),
            max_in_use: AtomicUsize::new(0),
            max_size: AtomicUsize::new(0),
        }
    }

    /// Returns the entry's slot.
    #[inline]
    pub(super) fn add(&self, entry: Entry) -> usize {
        self.add_to(&mut self.slots.lock(), entry)
    }

    /// Hands out a block of `size` bytes from the shelf.
    #[inline]
    pub(super) fn reissue(
        &self,
        lane: &Arc<Lane>,
        size: usize,
        requested: usize,
        site: &'static Location<'static>,
    ) -> Option<Grant> {
        let slots = &mut *self.slots.lock();
        let mut grant = slots.shelf.take(lane, size)?;
        let (start, holder) = (grant.block.addr.get(), Holder::Site(site));
        grant.slot = self.add_to(slots, Entry { start, size, requested, holder });
        Some(grant)
    }

    #[inline(always)]
    fn add_to(&self, slots: &mut Slots, entry: Entry) -> usize {
        slots.shelf.note_grant(entry.start, entry.size);
        let in_use = self.in_use() + entry.size;
        self.in_use.store(in_use, Relaxed);
        self.allocs.store(self.allocs() + 1, Relaxed);
        self.max_in_use.store(self.max_in_use.load(Relaxed).max(in_use), Relaxed);
        self.max_size.store(self.max_size.load(Relaxed).max(entry.size), Relaxed);
        let slot = slots.vacant.pop().unwrap_or_else(|| {
            slots.entries.push(None);
            slots.entries.len() - 1
        });
        slots.entries[slot] = Some(entry);
        slot
    }

    #[inline]
    pub(super) fn remove(&self, slot: usize) {
        self.remove_from(&mut self.slots.lock(), slot);
    }

    /// Like `remove`, and keeps the block on the shelf. Returns the one that had to make room.
    #[inline]
    pub(super) fn shelve(&self, grant: Grant) -> Option<Grant> {
        let slots = &mut *self.slots.lock();
        self.remove_from(slots, grant.slot);
        slots.shelf.put(grant)
    }

    pub(super) fn take_from_shelf(&self, take: fn(&mut Shelf) -> Vec<Grant>) -> Vec<Grant> {
        take(&mut self.slots.lock().shelf)
    }

    #[inline]
    fn remove_from(&self, slots: &mut Slots, slot: usize) {
        if let Some(entry) = slots.entries[slot].take() {
            self.in_use.store(self.in_use() - entry.size, Relaxed);
            slots.vacant.push(slot);
        }
    }

    pub(super) fn rename(&self, slot: usize, holder: Holder) {
        if let Some(entry) = &mut self.slots.lock().entries[slot] {
            entry.holder = holder;
        }
    }

    #[inline]
    pub(crate) fn in_use(&self) -> usize {
        self.in_use.load(Relaxed)
    }

    #[inline]
    pub(super) fn allocs(&self) -> u64 {
        self.allocs.load(Relaxed)
    }

    /// The blocks in use, in order of address.
    pub(crate) fn entries(&self) -> Vec<Entry> {
        let mut entries: Vec<_> = self.slots.lock().entries.iter().flatten().cloned().collect();
        entries.sort_unstable_by_key(|entry| entry.start);
        entries
    }

    /// The fields that the ledger knows.
    pub(super) fn stats(&self) -> Stats {
        Stats {
            num_allocs: self.allocs(),
            bytes_in_use: self.in_use(),
            max_bytes_in_use: self.max_in_use.load(Relaxed),
            max_alloc_size: self.max_size.load(Relaxed),
            ..Stats::default()
        }
    }

    pub(super) fn reset(&self) {
        let _slots = self.slots.lock();
        self.allocs.store(0, Relaxed);
        self.max_in_use.store(self.in_use(), Relaxed);
        self.max_size.store(0, Relaxed);
    }
}
