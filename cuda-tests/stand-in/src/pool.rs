//! The driver's own pool, which only counts bytes: it neither rounds nor fragments.

use crate::card::Origin;
use crate::work::Work;
use crate::*;
use std::ffi::c_int;

const RELEASE_THRESHOLD: u32 = 4;

pub(crate) struct Pool {
    pub threshold: usize,
    held: usize,
    max_held: usize,
    used: usize,
    max_used: usize,
}

impl Pool {
    pub const fn new() -> Self {
        Self { threshold: 0, held: 0, max_held: 0, used: 0, max_used: 0 }
    }
}

impl Card {
    pub fn return_to_pool(&mut self, start: usize) -> Status {
        self.pool.used -= self.regions.remove(&start).ok_or(ILLEGAL_ADDRESS)?.size;
        Ok(())
    }

    /// A plain allocation takes the pool's idle memory by itself.
    pub fn make_room(&mut self, size: usize) {
        if size > CAPACITY - self.used {
            self.shrink_pool(0);
        }
    }

    pub fn shrink_pool(&mut self, keep: usize) {
        let spare = self.pool.held.saturating_sub(keep.max(self.pool.used));
        self.pool.held -= spare;
        self.used -= spare;
    }
}

export! {
    fn cuDeviceGetMemPool(out: Out<usize>, device: c_int) {
        out.set(device::context_for(device)?)
    }

    fn cuMemAllocAsync(out: Out<usize>, size: usize, stream: usize) {
        let mut card = card_of_stream(stream)?;
        let index = card.stream(stream)?;
        if size == 0 {
            return out.set(0);
        }
        let start = card.new_addresses(size)?;
        if card.streams[index].capture.is_some() {
            // A graph's own memory, which the stand-in neither counts nor ever reuses.
            card.add_region(start, size, Origin::Graph);
            return out.set(start);
        }
        let growth = size.saturating_sub(card.pool.held - card.pool.used);
        card.charge(growth)?;
        card.add_region(start, size, Origin::Pool);
        let pool = &mut card.pool;
        (pool.held, pool.used) = (pool.held + growth, pool.used + size);
        (pool.max_held, pool.max_used) = (pool.max_held.max(pool.held), pool.max_used.max(pool.used));
        out.set(start)
    }

    fn cuMemFreeAsync(start: usize, stream: usize) {
        let mut card = card_of_stream(stream)?;
        let index = card.stream(stream)?;
        match card.regions.get(&start).map(|region| region.origin) {
            None if start == 0 => Ok(()),
            Some(Origin::Graph) => Ok(()),
            // A capture can free only what a capture has allocated.
            Some(Origin::Pool) if card.streams[index].capture.is_some() => Err(INVALID_VALUE),
            Some(Origin::Pool) => card.submit(stream, Work::PoolFree(start)),
            _ => {
                card.violate("cuMemFreeAsync got an address that cuMemAllocAsync did not return");
                Err(INVALID_VALUE)
            }
        }
    }

    fn cuMemPoolGetAttribute(pool: usize, attribute: u32, out: Out<usize>) {
        let pool = &card_of(pool)?.pool;
        let values = [pool.threshold, pool.held, pool.max_held, pool.used, pool.max_used];
        let index = attribute.wrapping_sub(RELEASE_THRESHOLD) as usize;
        out.set(*values.get(index).ok_or(NOT_SUPPORTED)?)
    }

    fn cuMemPoolSetAttribute(pool: usize, attribute: u32, value: *const usize) {
        if attribute != RELEASE_THRESHOLD {
            return Err(NOT_SUPPORTED);
        }
        // SAFETY: for this attribute the caller passes one 64-bit integer.
        card_of(pool)?.pool.threshold = *unsafe { value.as_ref() }.ok_or(INVALID_VALUE)?;
        Ok(())
    }

    fn cuMemPoolTrimTo(pool: usize, keep: usize) {
        card_of(pool)?.shrink_pool(keep);
        Ok(())
    }
}
