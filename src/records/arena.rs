//! A growing set of records that any thread can reach by a 32-bit id.
//!
//! # Invariants
//!
//! 1. Chunk `k` holds the ids from `2^k` up to `2^(k+1)`. Ids start at the first chunk's length.
//! 2. Records never move and live as long as the arena, so a stale id is safe to follow.
//!
//! # Progress
//!
//! Lock-free.

use super::lazy::OnceTable;
use crate::source::{AllocError, Source};
use crate::sys::sync::Ordering::Relaxed;
use crate::sys::sync::{AtomicU32, array_of, const_fn};
use crate::sys::{Table, Zeroable};

/// Names a record. Zero names none.
pub(crate) type Id = u32;

pub(crate) struct Arena<T> {
    chunks: [OnceTable<T>; 32],
    first: Id,
    next: AtomicU32,
}

impl<T> Arena<T> {
    const_fn! {
        /// `first_chunk` is a power of two, at least 2. Each later chunk doubles the arena.
        pub(crate) fn new(first_chunk: u32) -> Self {
            Self {
                chunks: array_of!(OnceTable::new()),
                first: first_chunk,
                next: AtomicU32::new(first_chunk),
            }
        }
    }

    /// The record with this id. `None` for zero, and for an id whose chunk is not there.
    #[inline]
    pub(crate) fn get(&self, id: Id) -> Option<&T> {
        let chunk = (id | 1).ilog2();
        let start = self.chunks[chunk as usize].start();
        // SAFETY: a chunk that is there has `2^chunk` records and lives as long as `self`.
        // Chunk 0 is never there, so `id` is at least `2^chunk`.
        (!start.is_null()).then(|| unsafe { &*start.add((id - (1 << chunk)) as usize) })
    }

    /// Every record that has been handed out.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (Id, &T)> {
        self.ids().filter_map(|id| Some((id, self.get(id)?)))
    }

    pub(crate) fn ids(&self) -> core::ops::Range<Id> {
        // ORDERING: Relaxed. `get` does the synchronising.
        self.first..self.next.load(Relaxed)
    }

    /// Whether the next record needs a new chunk.
    pub(crate) fn is_full(&self) -> bool {
        self.get(self.ids().end).is_none()
    }

    /// The bytes that are charged for the chunks.
    pub(crate) fn bytes(&self) -> usize {
        let present = (0..32).filter(|chunk| self.get(1 << chunk).is_some());
        present.map(|chunk| Table::<T>::bytes_for(1 << chunk)).sum()
    }
}

impl<T: Zeroable> Arena<T> {
    /// Hands out a record that nobody has had, in its default state.
    pub(crate) fn add(&self, source: &impl Source) -> Result<(Id, &T), AllocError> {
        loop {
            let id = self.ids().end;
            let after =
                id.checked_add(1).ok_or(AllocError::Exhausted { requested: size_of::<T>() })?;
            let Some(record) = self.get(id) else {
                self.chunks[id.ilog2() as usize].add(1 << id.ilog2(), source)?;
                continue;
            };
            // ORDERING: Relaxed. This only decides who gets the id.
            if self.next.compare_exchange(id, after, Relaxed, Relaxed).is_ok() {
                return Ok((id, record));
            }
        }
    }
}

impl<T> Drop for Arena<T> {
    fn drop(&mut self) {
        for (index, chunk) in self.chunks.iter_mut().enumerate() {
            // SAFETY: `add` gives each chunk this length.
            unsafe { chunk.free(1 << index) };
        }
    }
}
