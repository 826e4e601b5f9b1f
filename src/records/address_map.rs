//! A hash table from addresses to records, for the tools that watch a heap.
//!
//! Its pages are not charged to a limit: a tool must not lose sight of a heap because it is full.

use crate::sys::sync::{array_of, const_fn};
use crate::sys::{Guard, Locked};
use crate::sys::{Table, Zeroable};
use core::mem;
use crossbeam_utils::CachePadded;

const FEWEST_SLOTS: usize = 128;

#[derive(Clone, Copy, Default)]
struct Slot<V> {
    /// The address with its bits inverted, so that zero means empty and address 0 can be stored.
    key: usize,
    value: V,
}

// SAFETY: it is an integer and a `Zeroable` value.
unsafe impl<V: Zeroable> Zeroable for Slot<V> {}

/// Linear probing over a power of two of slots, at most three quarters of them used.
pub(crate) struct AddressMap<V> {
    slots: Table<Slot<V>>,
    len: usize,
}

impl<V: Zeroable + Copy> AddressMap<V> {
    pub(crate) const fn new() -> Self {
        Self { slots: Table::empty(), len: 0 }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    fn first_probe(&self, key: usize) -> usize {
        let mixed = (key as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        ((mixed ^ mixed >> 32).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) as usize & self.mask()
    }

    fn mask(&self) -> usize {
        self.slots.len().wrapping_sub(1)
    }

    /// The slot that has `key`, or else the empty one where it belongs. There are slots.
    fn probe(&self, key: usize) -> usize {
        let mut index = self.first_probe(key);
        while self.slots[index].key != key && self.slots[index].key != 0 {
            index = (index + 1) & self.mask();
        }
        index
    }

    fn position(&self, addr: usize) -> Option<usize> {
        (self.len != 0).then(|| self.probe(!addr)).filter(|&index| self.slots[index].key != 0)
    }

    pub(crate) fn get(&self, addr: usize) -> Option<V> {
        self.position(addr).map(|index| self.slots[index].value)
    }

    /// Grows the table if one more entry would crowd it. `false` if the OS has no memory for that.
    pub(crate) fn make_room(&mut self) -> bool {
        self.len < self.slots.len() / 4 * 3 || self.resize(2 * self.slots.len())
    }

    /// Adds or replaces an entry. `false` if the OS has no memory for it.
    #[must_use]
    pub(crate) fn insert(&mut self, addr: usize, value: V) -> bool {
        // A table that cannot grow may fill further, as long as a probe can end.
        if !self.make_room() && self.len + 1 >= self.slots.len() {
            return false;
        }
        let index = self.probe(!addr);
        self.len += usize::from(self.slots[index].key == 0);
        self.slots[index] = Slot { key: !addr, value };
        true
    }

    pub(crate) fn remove(&mut self, addr: usize) -> Option<V> {
        let mut hole = self.position(addr)?;
        let (removed, mask) = (self.slots[hole].value, self.mask());
        let mut next = (hole + 1) & mask;
        while self.slots[next].key != 0 {
            let wanted = self.first_probe(self.slots[next].key);
            if next.wrapping_sub(wanted) & mask >= next.wrapping_sub(hole) & mask {
                self.slots[hole] = self.slots[next];
                hole = next;
            }
            next = (next + 1) & mask;
        }
        self.slots[hole].key = 0;
        self.len -= 1;
        if self.slots.len() > FEWEST_SLOTS && self.len < self.slots.len() / 16 {
            self.resize(self.slots.len() / 4);
        }
        Some(removed)
    }

    fn resize(&mut self, slots: usize) -> bool {
        let Some(new) = Table::zeroed(slots.max(FEWEST_SLOTS)) else { return false };
        for slot in mem::replace(&mut self.slots, new).iter().filter(|slot| slot.key != 0) {
            let index = self.probe(slot.key);
            self.slots[index] = *slot;
        }
        true
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (usize, V)> {
        self.slots.iter().filter(|slot| slot.key != 0).map(|slot| (!slot.key, slot.value))
    }

    /// A copy to read once the lock around this map is let go.
    pub(crate) fn try_clone(&self) -> Option<Self> {
        let mut slots = Table::zeroed(self.slots.len())?;
        slots.copy_from_slice(&self.slots);
        Some(Self { slots, len: self.len })
    }
}

/// Maps that threads seldom meet on. All addresses of one 4 KiB page are in the same map.
#[allow(dead_code, reason = "only the features `checked` and `profile` have one")]
pub(crate) struct ShardedMap<V>([CachePadded<Locked<AddressMap<V>>>; 16]);

#[allow(dead_code, reason = "as for the type")]
impl<V: Zeroable + Copy> ShardedMap<V> {
    const_fn! {
        pub(crate) fn new() -> Self {
            Self(array_of!(CachePadded::new(Locked::new(AddressMap::new()))))
        }
    }

    pub(crate) fn lock(&self, addr: usize) -> Guard<'_, AddressMap<V>> {
        self.0[(addr >> 12) % self.0.len()].lock()
    }

    /// Locks each map in turn.
    pub(crate) fn each(&self) -> impl Iterator<Item = Guard<'_, AddressMap<V>>> {
        self.0.iter().map(|shard| shard.lock())
    }

    pub(crate) fn lock_for_fork(&self) {
        self.0.iter().for_each(|shard| shard.lock_for_fork());
    }

    pub(crate) fn unlock_after_fork(&self) {
        self.0.iter().for_each(|shard| shard.unlock_after_fork());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeMap;

    // SAFETY: it is an integer.
    unsafe impl Zeroable for i64 {}

    #[test]
    fn it_agrees_with_a_tree_as_it_grows_and_shrinks() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut map, mut tree) = (AddressMap::new(), BTreeMap::new());
        for inserts_in_100 in [90, 1, 60, 0] {
            for step in 0..40_000_i64 {
                let addr = rng.usize(..5000) * 4096;
                if rng.u32(..100) < inserts_in_100 {
                    assert!(map.insert(addr, step));
                    tree.insert(addr, step);
                } else {
                    assert_eq!(map.remove(addr), tree.remove(&addr));
                }
                assert_eq!((map.len(), map.get(0)), (tree.len(), tree.get(&0).copied()));
            }
            assert_eq!(map.try_clone().unwrap().iter().collect::<BTreeMap<_, _>>(), tree);
        }
        assert_eq!(map.slots.len(), FEWEST_SLOTS);
    }
}
