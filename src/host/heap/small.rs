//! The slow paths of small blocks: refilling an empty bin, and flushing a full one.

use super::bins::class_of;
use super::cache::{Cache, Owned, Stash};
use super::shards::{Shard, Wanted};
use super::slabs::Leased;
use super::{Heap, Victims};
use crate::host::geometry::{CLASS_COUNT, CLASSES, TINY_CLASSES, UNIT, slab_align};
use crate::host::homes;
use crate::layer::Refusal;
use crate::source::{AllocError, Host, Request, Source};
use crate::sys::sync::Ordering::Relaxed;
use crate::sys::unlikely;
use core::mem;

/// What a refill may make new slabs of.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pages {
    /// Only the thread's own empty slabs.
    Kept,
    Any,
}

impl<B: Source<Space = Host>> Heap<B> {
    /// A block of `class`, with every retry and wait.
    #[inline]
    pub(crate) fn allocate_small(
        &self,
        own: Option<Owned<'_>>,
        class: usize,
    ) -> Result<usize, Refusal> {
        let refill = |pages| {
            own.and_then(|own| {
                self.with_stash(own, |stash| self.refill(own, stash, class, pages))?
            })
        };
        // A request that its thread's own slabs can serve need not queue behind those that wait.
        if self.retry.waiting_bytes() != 0
            && let Some(Ok(block)) = unlikely(refill(Pages::Kept))
        {
            own.inspect(|&own| self.publish_if_due(own));
            return Ok(block);
        }
        let attempt = || refill(Pages::Any).unwrap_or_else(|| self.take_one(own, class));
        let reclaim = || {
            self.reclaim(own, Victims::All);
            self.slabs().list_nearly_full();
        };
        let block = self.retry.persist(CLASSES[class].size as usize, attempt, reclaim)?;
        own.inspect(|&own| self.publish_if_due(own));
        Ok(block)
    }

    /// Fills the bin if it is empty, and pops it. `None` if it has no slots, or stays empty.
    #[inline]
    fn refill(
        &self,
        own: Owned<'_>,
        stash: &mut Stash,
        class: usize,
        pages: Pages,
    ) -> Option<Result<usize, AllocError>> {
        let bins = &own.0.bins;
        own.add_other_allocations(bins.carry_allocations(class));
        if bins.filled(class).is_empty() {
            if !self.adjust_capacity(own, stash, class) {
                return None;
            }
            if let Err(error) = self.fill(own, stash, class, pages) {
                return Some(Err(error));
            }
        }
        // SAFETY: this is the owner, and `CLASSES[class]` exists.
        unsafe { bins.pop::<false>(class) }.map(Ok)
    }

    /// Puts blocks in an empty bin that has slots: at least one, if any pages may be used.
    #[inline]
    fn fill(
        &self,
        own: Owned<'_>,
        stash: &mut Stash,
        class: usize,
        pages: Pages,
    ) -> Result<(), AllocError> {
        let (bins, shape, slabs) = (&own.0.bins, &CLASSES[class], self.slabs());
        let (shard, base) = (self.shard_of(Some(own))?, bins.filled(class).start);
        let keeps_slab = shape.keeps_slab && self.share().keeps_slabs();
        // Filled from the top down, so that blocks are handed out in order of address.
        let end = base + stash.batch(class, bins.capacity(class), true);
        let mut next = end;
        while next != base {
            let kept = slabs.kept(mem::take(&mut stash.slabs[class]));
            let leased = match kept.or_else(|| slabs.lease_listed(class, shard)) {
                Some(leased) => leased,
                None if next == end && pages == Pages::Any => {
                    self.lease_another(Some(stash), class, shard)?
                }
                None => match self.lease_spare(stash, class, shard) {
                    Some(Ok(leased)) => leased,
                    _ => break,
                },
            };
            if class < TINY_CLASSES {
                // ORDERING: Relaxed. It is set before the cache has an owner.
                homes::set(leased.start(), Some(own.0.home.load(Relaxed)));
            }
            let (_, kept) = slabs.take(
                leased,
                next - base,
                keeps_slab,
                |first, count| {
                    next -= count;
                    // SAFETY: `take` finds at most the blocks asked for, so the slots are the
                    // bin's. The claim keeps thieves out.
                    unsafe { bins.write_run(next..next + count, first, shape.size as usize) };
                },
                // SAFETY: a slab that has emptied is ours to dispose of.
                &mut |start, order| unsafe { self.keep_spare(stash, start, order) },
            );
            stash.slabs[class] = kept.map_or(0, |leased| leased.id);
        }
        // SAFETY: this is the owner with the claim, and those slots were just written.
        unsafe { bins.keep_only(class, next..end) };
        own.add_moved(((end - next) * shape.size as usize) as isize);
        Ok(())
    }

    fn lease_spare(
        &self,
        stash: &mut Stash,
        class: usize,
        shard: &Shard<B>,
    ) -> Option<Result<Leased<'_>, AllocError>> {
        let start = stash.spares.pop(CLASSES[class].order.into())?;
        Some(self.lease_new(start, class, shard))
    }

    /// A slab when the shard's own list has none. Its own empty memory comes before other shards'
    /// partly used slabs, which their threads may still be working in, and those before growth.
    #[inline(never)]
    fn lease_another(
        &self,
        mut stash: Option<&mut Stash>,
        class: usize,
        shard: &Shard<B>,
    ) -> Result<Leased<'_>, AllocError> {
        if let Some(leased) = stash.as_mut().and_then(|stash| self.lease_spare(stash, class, shard))
        {
            return leased;
        }
        let (order, shards) = (usize::from(CLASSES[class].order), self.shards());
        let size = UNIT << order;
        let is_dense = self.allows_dense() && shard.is_ripe_for_dense(size);
        let wanted = Wanted {
            request: Request::new(size).with_align(slab_align(order)),
            most: stash
                .as_mut()
                .map_or(1, |it| it.spares.next_batch(order, self.share().spare_bytes())),
            is_dense: &|| is_dense,
        };
        let foreign =
            || self.slabs().lease_foreign(class, shard).inspect(|_| shard.note_borrowed(size));
        let run = match shards.take_cached_slabs(shard, wanted) {
            Some(run) => run,
            None => match (!shard.has_earned_growth(size, is_dense)).then(foreign).flatten() {
                Some(leased) => return Ok(leased),
                None => shards.obtain_slabs(shard, wanted),
            },
        };
        let leased = run.and_then(|run| {
            if let Some(stash) = stash {
                stash.spares.keep_rest(order, run.clone());
            }
            self.lease_new(run.start, class, shard)
        });
        leased.or_else(|error| foreign().ok_or(error))
    }

    fn lease_new(
        &self,
        start: usize,
        class: usize,
        shard: &Shard<B>,
    ) -> Result<Leased<'_>, AllocError> {
        #[cfg(feature = "checked")]
        // SAFETY: the memory is for this slab, and nobody else has it yet.
        unsafe {
            super::seal::seal_slab(start, class);
        }
        if class >= TINY_CLASSES {
            (0..1 << CLASSES[class].order).for_each(|unit| homes::set(start + unit * UNIT, None));
        }
        let leased =
            self.shards().with_room_for_records(|| self.slabs().lease_new(start, class, shard));
        // SAFETY: the memory did not become a slab, so it is still ours.
        leased.inspect_err(|_| unsafe {
            self.release_slabs(&mut [start], CLASSES[class].order.into())
        })
    }

    /// One block for a thread that has no cache, or cannot use it now.
    #[cold]
    fn take_one(&self, own: Option<Owned<'_>>, class: usize) -> Result<usize, AllocError> {
        let (shard, mut taken) = (self.shard_of(own)?, None);
        loop {
            if let Some(block) = taken {
                self.count_directly(own, 0, CLASSES[class].size as usize);
                return Ok(block);
            }
            let listed = self.slabs().lease_listed(class, shard);
            let leased = listed.map_or_else(|| self.lease_another(None, class, shard), Ok)?;
            // SAFETY: a slab that has emptied is ours to dispose of.
            let mut emptied = |start, order| unsafe { self.release_slabs(&mut [start], order) };
            self.slabs().take(leased, 1, false, |block, _| taken = Some(block), &mut emptied);
        }
    }

    /// Frees a block into `bin`, and makes room there first if need be.
    ///
    /// # Safety
    ///
    /// The block is a live one of this heap and of the bin's class, and is not used again.
    #[inline]
    pub(crate) unsafe fn release_small(&self, own: Option<Owned<'_>>, bin: usize, block: usize) {
        let class = class_of(bin);
        let cached = own.and_then(|own| {
            self.with_stash(own, |stash| {
                let bins = &own.0.bins;
                let is_full = || bins.filled(bin).len() >= bins.capacity(bin);
                if is_full() && self.adjust_capacity(own, stash, bin) && is_full() {
                    let capacity = bins.capacity(bin);
                    let count = if bin < CLASS_COUNT {
                        stash.batch(bin, capacity, false)
                    } else {
                        capacity
                    };
                    self.flush(own, stash, bin, count);
                }
                // SAFETY: `filled` has checked the bin's number, and the caller gives the block up.
                unsafe { own.push(bin, block) }
            })
        });
        if cached != Some(true) {
            // SAFETY: the caller gives the block up.
            unsafe { self.give_one(own, class, block) };
        }
        own.inspect(|&own| self.publish_if_due(own));
    }

    /// # Safety
    ///
    /// The block is a live one of this heap and class, and is not used again.
    #[cold]
    unsafe fn give_one(&self, own: Option<Owned<'_>>, class: usize, block: usize) {
        // SAFETY: the caller gives the block up, and a slab that empties is ours to dispose of.
        unsafe {
            let mut emptied = |start, order| self.release_slabs(&mut [start], order);
            self.slabs().give(class, 1, |_| block, &mut emptied);
        }
        self.count_directly(own, CLASSES[class].size as usize, 0);
    }

    /// Gives the `count` oldest blocks of a bin back to their slabs. `stash` stands for the claim.
    #[inline]
    pub(super) fn flush(&self, own: Owned<'_>, stash: &mut Stash, bin: usize, count: usize) {
        let (bins, class) = (&own.0.bins, class_of(bin));
        let filled = bins.filled(bin);
        let count = count.min(filled.len());
        if count == 0 {
            return;
        }
        // SAFETY: this is the owner with the claim, so the slots are its own, and their blocks are
        // free and of this class. They leave the bin before anything else can look at it.
        unsafe {
            let mut emptied = |start, order| self.keep_spare(stash, start, order);
            self.slabs().give(class, count, bins.reader(filled.start), &mut emptied);
            bins.keep_only(bin, filled.start + count..filled.end);
        }
        own.add_moved(-((count * CLASSES[class].size as usize) as isize));
    }

    /// Lets go of every kept slab, and releases every empty one and every large block.
    pub(super) fn empty_stash(&self, cache: &Cache, stash: &mut Stash) {
        for class in 0..CLASS_COUNT {
            if let Some(leased) = self.slabs().kept(mem::take(&mut stash.slabs[class])) {
                // SAFETY: a slab that has emptied is ours to dispose of.
                let mut emptied = |start, order| unsafe { self.keep_spare(stash, start, order) };
                self.slabs().take(leased, 0, false, |_, _| (), &mut emptied);
            }
        }
        self.release_pages(cache, stash);
    }

    /// Releases the empty slabs and the large blocks of a cache.
    pub(super) fn release_pages(&self, cache: &Cache, stash: &mut Stash) {
        // SAFETY: both keep only memory that was given up, and forget what they pass on.
        unsafe {
            stash.spares.release_all(|starts, order| self.release_slabs(starts, order));
            stash.recent.release_all(|block| {
                self.shards().release_large(cache.shard(), block);
                self.retry.wake_waiters();
            });
        }
    }

    /// # Safety
    ///
    /// `start` is an empty slab of this order, which the caller gives up.
    #[inline]
    pub(super) unsafe fn keep_spare(&self, stash: &mut Stash, start: usize, order: usize) {
        // SAFETY: every spare is such a slab, and is forgotten once it is passed on.
        let release = |starts: &mut [usize], order| unsafe { self.release_slabs(starts, order) };
        stash.spares.push(start, order, self.share().spare_bytes(), release);
    }

    /// # Safety
    ///
    /// Each is an empty slab of this order, which the caller gives up.
    #[inline(never)]
    unsafe fn release_slabs(&self, starts: &mut [usize], order: usize) {
        // SAFETY: as the caller promises.
        unsafe { self.shards().release_slabs(starts, UNIT << order) };
        self.retry.wake_waiters();
    }
}
