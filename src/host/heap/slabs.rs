//! All the slabs of a heap: where to find one with free blocks, and where freed blocks go.
//!
//! # Progress
//!
//! Lock-free.

use super::page_map::PageMap;
use super::slab::{Duty, Place, Slab};
use crate::host::geometry::{CLASS_COUNT, CLASSES, FIRST_SLAB_RECORDS, SHARDS, UNIT};
use crate::records::{Arena, Id, IdStack};
use crate::source::{AllocError, Source};
use crate::sys::sync::{array_of, const_fn};
use crossbeam_utils::CachePadded;

/// A slab that the caller leases.
#[derive(Clone, Copy)]
pub(super) struct Leased<'a> {
    pub(super) id: Id,
    slab: &'a Slab,
}

impl Leased<'_> {
    pub(super) fn start(self) -> usize {
        self.slab.place().start
    }
}

struct Shard {
    /// By class: slabs with free blocks, and slabs that have died since they were listed.
    listed: [IdStack; CLASS_COUNT],
    unused_records: IdStack,
}

pub(super) struct Slabs {
    records: Arena<Slab>,
    map: PageMap,
    shards: [CachePadded<Shard>; SHARDS],
}

/// Every shard, starting with `own`.
fn shards_from(own: usize) -> impl Iterator<Item = usize> {
    (0..SHARDS).map(move |step| (own + step) % SHARDS)
}

impl Slabs {
    const_fn! {
        pub(super) fn new() -> Self {
            Self {
                records: Arena::new(FIRST_SLAB_RECORDS),
                map: PageMap::new(),
                shards: array_of!(CachePadded::new(Shard {
                    listed: array_of!(IdStack::new()),
                    unused_records: IdStack::new(),
                })),
            }
        }
    }

    /// The slab that a cache has kept as `id`, if that is not zero.
    pub(super) fn kept(&self, id: Id) -> Option<Leased<'_>> {
        self.records.get(id).map(|slab| Leased { id, slab })
    }

    /// Leases a slab from the list of the shard `own`.
    #[inline]
    pub(super) fn lease_listed(&self, class: usize, own: usize) -> Option<Leased<'_>> {
        let shard = &self.shards[own];
        loop {
            let (id, slab) = shard.listed[class].pop(&self.records)?;
            if slab.lease() {
                debug_assert_eq!(slab.place().class, class);
                return Some(Leased { id, slab });
            }
            shard.unused_records.push(id, slab);
        }
    }

    /// Leases a slab from another shard's list, and makes `own` its shard.
    pub(super) fn lease_foreign(&self, class: usize, own: usize) -> Option<Leased<'_>> {
        let leased = shards_from(own).skip(1).find_map(|shard| self.lease_listed(class, shard))?;
        leased.slab.set_place(Place { shard: own, ..leased.slab.place() });
        Some(leased)
    }

    /// Makes a slab of the memory at `start`, which has the size and alignment for `class`.
    pub(super) fn lease_new(
        &self,
        start: usize,
        class: usize,
        shard: usize,
        source: &impl Source,
    ) -> Result<Leased<'_>, AllocError> {
        let (id, slab) = self.unused_record(shard, source)?;
        if let Err(error) = self.map.set(start..start + (UNIT << CLASSES[class].order), id, source)
        {
            self.shards[shard].unused_records.push(id, slab);
            return Err(error);
        }
        slab.start(Place { start, class, shard });
        Ok(Leased { id, slab })
    }

    fn unused_record(&self, own: usize, source: &impl Source) -> Result<(Id, &Slab), AllocError> {
        let reuse = || {
            shards_from(own).find_map(|shard| self.shards[shard].unused_records.pop(&self.records))
        };
        let reuse_dead = || {
            // The arena doubles unless the walk finds many, so every walk is paid for.
            let found = self.records.is_full().then(|| self.unlist_dead())?;
            (found >= self.records.ids().len() / 8).then(reuse)?
        };
        let add = || self.records.add(source).or_else(|error| reuse().ok_or(error));
        reuse().or_else(reuse_dead).map_or_else(add, Ok)
    }

    /// Frees the records of dead slabs from lists that nobody pops, and returns how many.
    fn unlist_dead(&self) -> usize {
        let mut found = 0;
        for shard in &self.shards {
            for listed in &shard.listed {
                for (id, slab) in listed.drain(&self.records) {
                    let is_dead = slab.is_dead();
                    found += usize::from(is_dead);
                    if is_dead { &shard.unused_records } else { listed }.push(id, slab);
                }
            }
        }
        found
    }

    /// Takes up to `most` blocks in order of address, and passes each run of neighbours to `found`
    /// as its start and length. The slab stays leased if `keep` is set and it had enough. Returns how many it took, and the slab if so.
    ///
    /// A slab that turns out to be empty, as when `most` is zero, goes to `emptied`.
    #[inline]
    pub(super) fn take<'a>(
        &self,
        leased: Leased<'a>,
        most: usize,
        keep: bool,
        mut found: impl FnMut(usize, usize),
        emptied: &mut impl FnMut(usize, usize),
    ) -> (usize, Option<Leased<'a>>) {
        let place = leased.slab.place();
        let class = &CLASSES[place.class];
        let (size, mut taken) = (class.size as usize, 0);
        for word in 0..usize::from(class.blocks).div_ceil(64) {
            if taken == most {
                break;
            }
            let mut bits = leased.slab.take(word, most - taken);
            let first = place.start + word * 64 * size;
            while bits != 0 {
                let run_start = bits.trailing_zeros() as usize;
                let run = (bits >> run_start).trailing_ones() as usize;
                found(first + run_start * size, run);
                taken += run;
                bits &= bits.wrapping_add(1 << run_start);
            }
        }
        let keep = keep && taken == most;
        let duty = leased.slab.finish_taking(class, taken, keep);
        self.discharge(duty, leased.id, leased.slab, place, emptied);
        (taken, keep.then_some(leased))
    }

    /// Frees `count` blocks of `class`, whose addresses `block` gives. Neighbours in a slab share
    /// their atomic operations. The start and order of each slab that empties go to `emptied`.
    ///
    /// # Safety
    ///
    /// The blocks were taken from these slabs for `class`, and are not used again.
    #[inline]
    pub(super) unsafe fn give(
        &self,
        class: usize,
        count: usize,
        block: impl Fn(usize) -> usize,
        emptied: &mut impl FnMut(usize, usize),
    ) {
        let class = &CLASSES[class];
        let (size, mut next) = (class.size as usize, 0);
        while next < count {
            let (run_start, addr) = (next, block(next));
            next += 1;
            let Some((id, slab)) = self.slab_at(addr) else { continue };
            let place = slab.place();
            let index = class.index_at(addr - place.start);
            let (word, mut bits) = (index / 64, 1 << (index % 64));
            let first = place.start + word * 64 * size;
            let span = (usize::from(class.blocks) - word * 64).min(64) * size;
            while next < count {
                let offset = block(next).wrapping_sub(first);
                if offset >= span {
                    break;
                }
                bits |= 1 << (class.index_at(offset) % 64);
                next += 1;
            }
            let duty = slab.give(class, word, bits, next - run_start);
            self.discharge(duty, id, slab, place, emptied);
        }
    }

    #[inline(always)]
    fn slab_at(&self, addr: usize) -> Option<(Id, &Slab)> {
        let id = self.map.get(addr)?;
        Some((id, self.records.get(id)?))
    }

    /// `place` was read before the change of state, since a dead slab's record may be reused.
    #[inline]
    fn discharge(
        &self,
        duty: Duty,
        id: Id,
        slab: &Slab,
        place: Place,
        emptied: &mut impl FnMut(usize, usize),
    ) {
        let shard = &self.shards[place.shard];
        match duty {
            Duty::None => return,
            Duty::List => return shard.listed[place.class].push(id, slab),
            Duty::FreeMemory => {}
            Duty::FreeMemoryAndRecord => shard.unused_records.push(id, slab),
        }
        emptied(place.start, CLASSES[place.class].order.into());
    }

    /// Lists the slabs of `class` that have too few free blocks to be listed otherwise. It looks
    /// at every slab, so it is the last resort before a wait.
    pub(super) fn list_nearly_full(&self, class: usize) {
        for (id, slab) in self.records.iter() {
            if slab.place().class == class && slab.list_if_any_free() {
                let place = slab.place();
                self.shards[place.shard].listed[place.class].push(id, slab);
            }
        }
    }

    /// By class: the slabs, and the blocks that are out of them.
    pub(super) fn census(&self) -> [(usize, usize); CLASS_COUNT] {
        let mut census = [(0, 0); CLASS_COUNT];
        for (_, slab) in self.records.iter().filter(|(_, slab)| slab.out() != 0) {
            let (slabs, out) = &mut census[slab.place().class];
            (*slabs, *out) = (*slabs + 1, *out + slab.out());
        }
        census
    }
}
