//! Who has which block of one stream, and the counts that follow from it.
//!
//! Nothing allocates under its lock: that could wait at the host's limit for a listener that is
//! about to drop a buffer.

use super::allocation::Grant;
use super::copy_out;
use super::shelf::{Shelf, Taken};
use crate::sys::Locked;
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
    Label(&'static str),
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Site(site) => write!(f, "{}:{}", site.file(), site.line()),
            Self::Tag(tag) => f.write_str(tag),
            Self::Label(label) => f.write_str(label),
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

impl Slots {
    #[inline]
    fn has_room(&self) -> bool {
        !self.vacant.is_empty()
            || self.entries.len() < self.entries.capacity().min(self.vacant.capacity())
    }
}

pub(crate) struct Ledger {
    slots: Locked<Slots>,
    // ORDERING: Relaxed throughout. The counts are written under the lock, and are atomic only so
    // that reading them needs none.
    allocs: AtomicU64,
    in_use: AtomicUsize,
    max_size: AtomicUsize,
}

impl Ledger {
    pub(super) fn new() -> Self {
        Self {
            slots: Locked::new(Slots::default()),
            allocs: AtomicU64::new(0),
            in_use: AtomicUsize::new(0),
            max_size: AtomicUsize::new(0),
        }
    }

    /// Returns the entry's slot.
    #[inline]
    pub(super) fn add(&self, entry: Entry) -> usize {
        loop {
            let mut slots = self.slots.lock();
            if slots.has_room() {
                return self.add_to(&mut slots, entry);
            }
            let room = 2 * slots.entries.len() + 16;
            drop(slots);
            let (mut entries, mut vacant) = (Vec::with_capacity(room), Vec::with_capacity(room));
            let slots = &mut *self.slots.lock();
            if slots.entries.len() < room {
                entries.append(&mut slots.entries);
                vacant.append(&mut slots.vacant);
                (slots.entries, slots.vacant) = (entries, vacant);
            }
        }
    }

    /// Hands out a block of `size` bytes from the shelf.
    #[inline]
    pub(super) fn reissue(&self, size: usize, requested: usize, holder: &Holder) -> Option<Grant> {
        let slots = &mut *self.slots.lock();
        let mut grant = slots.has_room().then(|| slots.shelf.take(size))??;
        let (start, holder) = (grant.block.start, holder.clone());
        grant.slot = self.add_to(slots, Entry { start, size, requested, holder });
        Some(grant)
    }

    #[inline(always)]
    fn add_to(&self, slots: &mut Slots, entry: Entry) -> usize {
        slots.shelf.note_grant(entry.start, entry.size);
        self.in_use.store(self.in_use() + entry.size, Relaxed);
        self.allocs.store(self.allocs() + 1, Relaxed);
        self.max_size.store(self.max_size().max(entry.size), Relaxed);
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

    pub(super) fn take_from_shelf(&self, take: fn(&mut Shelf) -> Taken) -> Taken {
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

    /// The blocks in use.
    pub(super) fn entries(&self) -> Vec<Entry> {
        let mut entries = Vec::new();
        let copy =
            |slots: &Slots, out: &mut Vec<_>| out.extend(slots.entries.iter().flatten().cloned());
        copy_out(&self.slots, &mut entries, |slots| slots.entries.len(), copy);
        entries
    }

    #[inline]
    pub(super) fn max_size(&self) -> usize {
        self.max_size.load(Relaxed)
    }

    /// Runs `look` on the number of blocks on the shelf, which does not change meanwhile.
    pub(super) fn with_shelved<T>(&self, look: impl FnOnce(usize) -> T) -> T {
        let slots = self.slots.lock();
        look(slots.shelf.len())
    }

    pub(super) fn reset(&self) {
        let _slots = self.slots.lock();
        self.allocs.store(0, Relaxed);
        self.max_size.store(0, Relaxed);
    }
}
