//! Empty slabs that a thread keeps, so that it seldom takes the lock of a shard.

use crate::host::geometry::{ORDERS, SPARE_BYTES, UNIT};
use core::ops::Range;

/// The most spares of order zero. Each higher order has half as many.
const MOST: usize = SPARE_BYTES / UNIT;

pub(super) struct Spares {
    /// One order after another. The newest is last, and the likeliest to be in the processor's cache.
    starts: [usize; 2 * MOST],
    counts: [usize; ORDERS],
    bytes: usize,
    /// How many slabs the last visit to a shard asked for.
    last_batch: [usize; ORDERS],
}

fn first_of(order: usize) -> usize {
    2 * MOST - ((2 * MOST) >> order)
}

/// How many slabs of an order fit in `bytes`.
fn room(order: usize, bytes: usize) -> usize {
    (bytes.min(SPARE_BYTES) / UNIT) >> order
}

impl Spares {
    pub(super) const fn new() -> Self {
        Self { starts: [0; 2 * MOST], counts: [0; ORDERS], bytes: 0, last_batch: [0; ORDERS] }
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn pop(&mut self, order: usize) -> Option<usize> {
        self.counts[order] = self.counts[order].checked_sub(1)?;
        self.bytes -= UNIT << order;
        Some(self.starts[first_of(order) + self.counts[order]])
    }

    /// How many slabs to ask for, with `most_bytes` of room. It doubles, so that a thread which
    /// allocates little takes little.
    pub(super) fn next_batch(&mut self, order: usize, most_bytes: usize) -> usize {
        self.last_batch[order] =
            (2 * self.last_batch[order]).min(room(order, most_bytes) / 2).max(1);
        self.last_batch[order]
    }

    /// Keeps all but the first of a batch, when there is no spare of this order.
    pub(super) fn keep_rest(&mut self, order: usize, run: Range<usize>) {
        let size = UNIT << order;
        self.counts[order] = run.len() / size - 1;
        self.bytes += run.len() - size;
        for (index, start) in
            self.starts[first_of(order)..][..self.counts[order]].iter_mut().enumerate()
        {
            *start = run.end - (index + 1) * size;
        }
    }

    /// Adds a slab. If its order has no room left in `most_bytes`, the older half go to `release`.
    #[inline]
    pub(super) fn push(
        &mut self,
        start: usize,
        order: usize,
        most_bytes: usize,
        mut release: impl FnMut(&mut [usize], usize),
    ) {
        let (most, count) = (room(order, most_bytes), self.counts[order]);
        if count >= most && count != 0 {
            self.release_oldest(order, count - most / 2, &mut release);
        }
        if most == 0 {
            return release(&mut [start], order);
        }
        self.starts[first_of(order) + self.counts[order]] = start;
        self.counts[order] += 1;
        self.bytes += UNIT << order;
    }

    pub(super) fn release_all(&mut self, mut release: impl FnMut(&mut [usize], usize)) {
        for order in 0..ORDERS {
            self.last_batch[order] = 0;
            if self.counts[order] != 0 {
                self.release_oldest(order, self.counts[order], &mut release);
            }
        }
    }

    fn release_oldest(
        &mut self,
        order: usize,
        count: usize,
        release: &mut impl FnMut(&mut [usize], usize),
    ) {
        let starts = &mut self.starts[first_of(order)..][..self.counts[order]];
        release(&mut starts[..count], order);
        starts.copy_within(count.., 0);
        self.counts[order] -= count;
        self.bytes -= count * (UNIT << order);
    }
}
