//! Who has which block of one stream.

use super::cache::{Span, Tier};
use super::chain::Chain;
use super::lock::Lock;
use super::temporaries::Temporaries;
use super::totals::{Account, Totals};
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

/// `vacant` has room for every slot, so that a drop never allocates.
#[derive(Default)]
struct Slots {
    entries: Vec<Option<Entry>>,
    vacant: Vec<usize>,
    temporaries: Temporaries,
}

pub(super) struct Ledger {
    slots: Lock<Slots>,
    /// Its counts are written under the lock.
    pub(super) account: &'static Account,
}

impl Ledger {
    /// Returns the entry's slot.
    pub(super) fn add(&self, block: Span, requested: usize, holder: &Holder) -> usize {
        loop {
            let mut slots = self.slots.lock_without_allocating();
            if let Some(slot) = slots.vacant.pop() {
                self.fill(&mut slots, slot, block, requested, holder);
                return slot;
            }
            drop(slots);
            self.slots.with(|Slots { entries, vacant, .. }| {
                let added = entries.len()..2 * entries.len() + 16;
                entries.resize(added.end, None);
                vacant.reserve(added.end - vacant.len());
                vacant.extend(added.rev());
            });
        }
    }

    /// Enters the block of `size` bytes that `take` finds in the pool, and returns its start and slot.
    #[inline]
    pub(super) fn reissue(
        &self,
        (size, requested): (usize, usize),
        holder: &Holder,
        take: impl FnOnce() -> Option<usize>,
    ) -> Option<(usize, usize)> {
        let slots = &mut *self.slots.lock_without_allocating();
        let slot = *slots.vacant.last()?;
        let start =
            (Tier::of(size) == Tier::Small || slots.temporaries.may_reuse()).then(take)??;
        slots.vacant.pop();
        self.fill(slots, slot, start..start + size, requested, holder);
        Some((start, slot))
    }

    #[inline(always)]
    fn fill(&self, slots: &mut Slots, slot: usize, block: Span, requested: usize, holder: &Holder) {
        let (start, size) = (block.start, block.end - block.start);
        if Tier::of(size) == Tier::Large {
            slots.temporaries.note_grant(start);
        }
        self.account.add(size);
        // The slot is vacant. With no old entry to drop, the new one is made in place.
        let new = || Entry { start, size, requested, holder: holder.clone() };
        slots.entries[slot].get_or_insert_with(new);
    }

    /// Returns whether the block is of a kind that the pool may keep.
    #[inline]
    pub(super) fn remove(&self, slot: usize) -> bool {
        let slots = &mut *self.slots.lock_without_allocating();
        let Some(Entry { start, size, .. }) = slots.entries[slot].take() else { return false };
        self.account.subtract(size);
        slots.vacant.push(slot);
        Tier::of(size) == Tier::Small || slots.temporaries.note_drop(start)
    }

    /// Whether the pool's large blocks may stay unmerged while another is placed.
    pub(super) fn may_temporaries_stay(&self) -> bool {
        self.slots.lock_without_allocating().temporaries.may_stay()
    }

    pub(super) fn rename(&self, slot: usize, holder: Holder) {
        if let Some(entry) = &mut self.slots.lock_without_allocating().entries[slot] {
            entry.holder = holder;
        }
    }
}

/// The ledgers of a store. Each outlives its lane, and then serves another.
pub(super) struct Ledgers {
    all: Chain<Ledger>,
    spare: Lock<Vec<&'static Ledger>>,
}

impl Ledgers {
    pub(super) fn new() -> Self {
        Self { all: Chain::new(), spare: Lock::new(Vec::new()) }
    }

    pub(super) fn open(&'static self, totals: &'static Totals) -> &'static Ledger {
        self.spare.with(|spare| {
            spare.pop().unwrap_or_else(|| {
                let slots = Slots::default();
                self.all.push(Ledger { slots: Lock::new(slots), account: totals.add_account() })
            })
        })
    }

    pub(super) fn close(&self, ledger: &'static Ledger) {
        self.spare.with(|spare| spare.push(ledger));
    }

    /// The blocks in use, in order of address.
    pub(super) fn entries(&self) -> Vec<Entry> {
        let mut entries = Vec::new();
        for ledger in self.all.iter() {
            ledger.slots.with(|slots| entries.extend(slots.entries.iter().flatten().cloned()));
        }
        entries.sort_unstable_by_key(|entry| entry.start);
        entries
    }
}
