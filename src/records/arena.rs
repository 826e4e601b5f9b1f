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
use core::ops::Range;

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

    pub(crate) fn ids(&self) -> Range<Id> {
        // ORDERING: Relaxed. `get` does the synchronising.
        self.first..self.next.load(Relaxed)
    }

    /// Whether the next record needs a new chunk.
    pub(crate) fn is_full(&self) -> bool {
        self.get(self.ids().end).is_none()
    }

    /// The bytes that are charged for the records.
    pub(crate) fn bytes(&self) -> usize {
        self.ids().len() * size_of::<T>()
    }
}

impl<T: Zeroable> Arena<T> {
    /// Hands out a record that nobody has had, in its default state. Only such records are charged,
    /// since the rest of a chunk is not resident.
    pub(crate) fn add(&self, source: &impl Source) -> Result<(Id, &T), AllocError> {
        let id = self.add_run(1, source)?.start;
        self.get(id).map(|record| (id, record)).ok_or(AllocError::Unsupported)
    }

    /// Like `add`, for up to `most` records that lie side by side.
    pub(crate) fn add_run(&self, most: u32, source: &impl Source) -> Result<Range<Id>, AllocError> {
        let bytes = |count: usize| count * size_of::<T>();
        source.charge_records(bytes(most as usize))?;
        let run = self.next_run(most);
        let unused = most as usize - run.as_ref().map_or(0, Range::len);
        if unused != 0 {
            source.refund_records(bytes(unused));
        }
        run.ok_or(AllocError::Exhausted { requested: size_of::<T>() })
    }

    fn next_run(&self, most: u32) -> Option<Range<Id>> {
        loop {
            let id = self.ids().end;
            if self.get(id).is_none() {
                self.chunks[id.ilog2() as usize].offer(Table::zeroed(1 << id.ilog2())?);
                continue;
            }
            let end = id.checked_add(most)?.min(2u32.saturating_pow(id.ilog2() + 1));
            // ORDERING: Relaxed. This only decides who gets the ids.
            if self.next.compare_exchange(id, end, Relaxed, Relaxed).is_ok() {
                return Some(id..end);
            }
        }
    }
}

impl<T> Drop for Arena<T> {
    fn drop(&mut self) {
        for (index, chunk) in self.chunks.iter_mut().enumerate() {
            // SAFETY: `next_run` gives each chunk this length.
            unsafe { chunk.free(1 << index) };
        }
    }
}
