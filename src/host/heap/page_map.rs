//! From any address in a slab to the slab's record.
//!
//! A three-level table. Levels are added as addresses need them and stay for the heap's life. An
//! entry is meaningful only while its slab lives: the next slab in that place overwrites it.
//!
//! # Progress
//!
//! Lock-free.

use crate::host::geometry::{MAP_BITS, UNIT};
use crate::records::{Id, Lazy};
use crate::source::{AllocError, Source};
use crate::sys::sync::Ordering::Relaxed;
use crate::sys::sync::{AtomicU32, array_of, const_fn};
use core::ops::Range;

const ROOT: usize = 1 << MAP_BITS[0];
const MIDDLE: usize = 1 << MAP_BITS[1];
const LEAF: usize = 1 << MAP_BITS[2];

pub(super) struct PageMap([Lazy<Lazy<AtomicU32, LEAF>, MIDDLE>; ROOT]);

#[inline(always)]
fn path(addr: usize) -> [usize; 3] {
    let unit = addr / UNIT;
    [unit / LEAF / MIDDLE, unit / LEAF % MIDDLE, unit % LEAF]
}

impl PageMap {
    const_fn! {
        pub(super) fn new() -> Self {
            Self(array_of!(Lazy::new()))
        }
    }

    #[inline(always)]
    pub(super) fn get(&self, addr: usize) -> Option<Id> {
        let [root, middle, leaf] = path(addr);
        // ORDERING: Relaxed. The caller has one of the slab's blocks, which left the slab after
        // `set`.
        Some(self.0.get(root)?.get()?[middle].get()?[leaf].load(Relaxed))
    }

    pub(super) fn set(
        &self,
        slab: Range<usize>,
        id: Id,
        source: &impl Source,
    ) -> Result<(), AllocError> {
        for addr in slab.step_by(UNIT) {
            let [root, middle, leaf] = path(addr);
            let middles = self.0.get(root).ok_or(AllocError::Unsupported)?.get_or_add(source)?;
            // ORDERING: Relaxed. See `get`.
            middles[middle].get_or_add(source)?[leaf].store(id, Relaxed);
        }
        Ok(())
    }
}
