//! Empty slabs that a thread keeps, so that it seldom takes the lock of the buffer.

use super::Layers;
use crate::host::geometry::{ORDERS, SPARE_BYTES, UNIT, slab_align};
use crate::source::{AllocError, Host, Request, Source};

const MOST: usize = SPARE_BYTES / UNIT;

pub(super) struct Spares {
    /// By order. The newest is last, and is the likeliest to be in the processor's cache.
    starts: [[usize; MOST]; ORDERS],
    counts: [usize; ORDERS],
    /// How many slabs the last visit to the buffer asked for. It doubles, so that a thread which
    /// allocates little takes little.
    last_batch: [usize; ORDERS],
}

pub(super) fn slab_request(order: usize, dense: bool) -> Request {
    Request::new(UNIT << order).with_align(slab_align(order)).with_dense(dense)
}

impl Spares {
    pub(super) const fn new() -> Self {
        Self { starts: [[0; MOST]; ORDERS], counts: [0; ORDERS], last_batch: [0; ORDERS] }
    }

    pub(super) fn pop(&mut self, order: usize) -> Option<usize> {
        self.counts[order] = self.counts[order].checked_sub(1)?;
        Some(self.starts[order][self.counts[order]])
    }

    /// Gets a run of slabs when there is none of this order, and returns the first.
    pub(super) fn restock<B: Source<Space = Host>>(
        &mut self,
        order: usize,
        dense: bool,
        layers: &Layers<B>,
    ) -> Result<usize, AllocError> {
        let batch = (2 * self.last_batch[order]).min((MOST / 2) >> order).max(1);
        self.last_batch[order] = batch;
        let run = layers.inner().inner().allocate_run(slab_request(order, dense), batch)?;
        let size = UNIT << order;
        self.counts[order] = run.size / size - 1;
        for (index, start) in self.starts[order][..self.counts[order]].iter_mut().enumerate() {
            *start = run.addr.get() + run.size - (index + 1) * size;
        }
        Ok(run.addr.get())
    }

    /// # Safety
    ///
    /// `start` is an empty slab of this order from `layers`, which the caller gives up.
    pub(super) unsafe fn push<B: Source<Space = Host>>(
        &mut self,
        start: usize,
        order: usize,
        layers: &Layers<B>,
    ) {
        if self.counts[order] == MOST >> order {
            self.release_oldest(order, self.counts[order].div_ceil(2), layers);
        }
        self.starts[order][self.counts[order]] = start;
        self.counts[order] += 1;
    }

    pub(super) fn release_all<B: Source<Space = Host>>(&mut self, layers: &Layers<B>) {
        for order in 0..ORDERS {
            self.last_batch[order] = 0;
            if self.counts[order] != 0 {
                self.release_oldest(order, self.counts[order], layers);
            }
        }
    }

    fn release_oldest<B: Source<Space = Host>>(
        &mut self,
        order: usize,
        count: usize,
        layers: &Layers<B>,
    ) {
        let starts = &mut self.starts[order][..self.counts[order]];
        // SAFETY: every spare is an unused block of this size from the buffer, and these leave
        // the list just below.
        unsafe { layers.inner().inner().release_all(&mut starts[..count], UNIT << order) };
        starts.copy_within(count.., 0);
        self.counts[order] -= count;
        layers.wake_waiters();
    }
}
