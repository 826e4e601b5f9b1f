//! Which thread last took blocks from each slab of a tiny class.
//!
//! A thread that reused a tiny block from another thread's slab would share a cache line with
//! that thread. So a free looks here, and sends such a block home. It is only a hint: the table
//! wraps at 4 GiB, and threads at 70, and a wrong answer costs only time. So every access is
//! Relaxed.
//!
//! A thread's *mask* has four of eight bits, and its slabs are marked with the other four. No
//! mark is part of another, so one `and` tells a stranger's slab from both its own and unmarked.

use super::geometry::UNIT;
use crate::sys::sync::Ordering::Relaxed;
use core::sync::atomic::AtomicU8;

const ENTRIES: usize = 1 << (32 - UNIT.ilog2());

static HOMES: [AtomicU8; ENTRIES] = [const { AtomicU8::new(0) }; ENTRIES];

#[inline(always)]
fn entry(addr: usize) -> &'static AtomicU8 {
    &HOMES[addr as u32 as usize / UNIT]
}

/// The mask of the cache with this number.
pub(crate) fn mask(number: u32) -> u8 {
    (0..=u8::MAX).filter(|mask| mask.count_ones() == 4).nth(number as usize % 70).unwrap_or(0)
}

#[inline(always)]
pub(crate) fn is_foreign(addr: usize, mask: u8) -> bool {
    entry(addr).load(Relaxed) & mask != 0
}

/// Gives the unit at `addr` to the thread with this mask, or with `None` to every thread.
pub(crate) fn set(addr: usize, mask: Option<u8>) {
    let mark = mask.map_or(0, |mask| !mask);
    // Not writing keeps the line shared, and most of the table unbacked.
    if entry(addr).load(Relaxed) != mark {
        entry(addr).store(mark, Relaxed);
    }
}
