//! Which thread last took blocks from each slab of a tiny class.
//!
//! A thread that reused a tiny block from another thread's slab would share a cache line with
//! that thread. So a free looks here, and sends such a block home. It is only a hint: the table
//! wraps at 4 GiB, and thread numbers at 256, and a wrong answer costs only time.

use super::geometry::UNIT;
use crate::sys::sync::Ordering::Relaxed;
use core::sync::atomic::AtomicU8;

const ENTRIES: usize = 1 << (32 - UNIT.ilog2());

static HOMES: [AtomicU8; ENTRIES] = [const { AtomicU8::new(0) }; ENTRIES];

#[inline(always)]
fn entry(addr: usize) -> &'static AtomicU8 {
    &HOMES[addr as u32 as usize / UNIT]
}

#[inline(always)]
pub(crate) fn get(addr: usize) -> u8 {
    // ORDERING: Relaxed. A hint.
    entry(addr).load(Relaxed)
}

/// `slab` is one unit long, as every slab of a tiny class is.
pub(crate) fn set(slab: usize, home: u8) {
    // Not writing keeps the line shared, and the first thread's part of the table unbacked.
    if get(slab) != home {
        // ORDERING: Relaxed. A hint.
        entry(slab).store(home, Relaxed);
    }
}
