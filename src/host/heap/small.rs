//! The slow paths of small blocks: refilling an empty bin, and flushing a full one.

use super::bins::class_of;
use super::cache::{Owned, Stash};
use super::slabs::Leased;
use super::spares::slab_request;
use super::{Heap, Victims};
use crate::host::geometry::{CLASS_COUNT, CLASSES, TINY_CLASSES, UNIT};
use crate::host::homes;
use crate::layer::Refusal;
use crate::source::{Addr, AllocError, Block, Host, Source};

impl<B: Source<Space = Host>> Heap<B> {
    /// A block of `class`, with every retry and wait.
    #[inline]
    pub(crate) fn allocate_small(
        &self,
        own: Option<Owned<'_>>,
        class: usize,
    ) -> Result<usize, Refusal> {
        let attempt = || {
            let from_cache =
                own.and_then(|own| own.with_stash(|stash| self.refill(own, stash, class)));
            from_cache.unwrap_or_else(|| self.take_one(own, class))
        };
        let reclaim = || {
            self.reclaim(own, Victims::All);
            self.slabs.list_nearly_full(class);
        };
        let block = self.layers.persist(CLASSES[class].size as usize, attempt, reclaim)?;
        own.inspect(|&own| self.publish_if_due(own));
        Ok(block)
    }

    /// Fills the bin if it is empty, and pops it.
    #[inline]
    fn refill(&self, own: Owned<'_>, stash: &mut Stash, class: usize) -> Result<usize, AllocError> {
        let (bins, shape, shard) = (&own.0.bins, &CLASSES[class], own.0.shard());
        own.add_other_allocations(bins.carry_allocations(class));
        let filled = bins.filled(class);
        if filled.is_empty() {
            // Filled from the top down, so that blocks are handed out in order of address.
            let end = filled.start + shape.batch();
            let mut next = end;
            while next != filled.start {
                let kept = self.slabs.kept(core::mem::take(&mut stash.slabs[class]));
                let leased = match kept.or_else(|| self.slabs.lease_listed(class, shard)) {
                    Some(leased) => leased,
                    None if next == end => self.lease_another(stash, class, shard)?,
                    None => break,
                };
                if class < TINY_CLASSES {
                    homes::set(leased.start(), Some(own.0.home()));
                }
                let (_, kept) = self.slabs.take(
                    leased,
                    next - filled.start,
                    shape.keeps_slab,
                    |first, count| {
                        next -= count;
                        // SAFETY: `take` finds at most the blocks asked for, so the slots are the
                        // bin's. The claim keeps thieves out.
                        unsafe { bins.write_run(next..next + count, first, shape.size as usize) };
                    },
                    // SAFETY: a slab that has emptied is ours to dispose of.
                    &mut |start, order| unsafe { stash.spares.push(start, order, &self.layers) },
                );
                stash.slabs[class] = kept.map_or(0, |leased| leased.id);
            }
            // SAFETY: this is the owner with the claim, and those slots were just written.
            unsafe { bins.keep_only(class, next..end) };
            own.add_moved(((end - next) * shape.size as usize) as isize);
        }
        // SAFETY: this is the owner, and `CLASSES[class]` exists.
        unsafe { bins.pop::<false>(class) }.ok_or(AllocError::Unsupported)
    }

    /// A slab when the thread's own list has none. Its own empty ones come before other threads'
    /// partly used ones, which they may still be working in.
    fn lease_another(
        &self,
        stash: &mut Stash,
        class: usize,
        shard: usize,
    ) -> Result<Leased<'_>, AllocError> {
        let order = CLASSES[class].order.into();
        let start = match stash.spares.pop(order) {
            Some(start) => start,
            None => match self.slabs.lease_foreign(class, shard) {
                Some(leased) => return Ok(leased),
                None => stash.spares.restock(order, self.allows_dense(0), &self.layers)?,
            },
        };
        self.lease_new(start, class, shard)
    }

    fn lease_new(
        &self,
        start: usize,
        class: usize,
        shard: usize,
    ) -> Result<Leased<'_>, AllocError> {
        #[cfg(feature = "checked")]
        // SAFETY: the memory is for this slab, and nobody else has it yet.
        unsafe {
            crate::host::hooks::seal_slab(start, class);
        }
        if class >= TINY_CLASSES {
            (0..1 << CLASSES[class].order).for_each(|unit| homes::set(start + unit * UNIT, None));
        }
        let leased = self
            .with_room_for_records(|| self.slabs.lease_new(start, class, shard, self.limited()));
        // SAFETY: the memory did not become a slab, so it is still ours.
        leased.inspect_err(|_| unsafe { self.release_slab(start, CLASSES[class].order.into()) })
    }

    /// One block for a thread that has no cache, or whose cache a thief has.
    #[cold]
    fn take_one(&self, own: Option<Owned<'_>>, class: usize) -> Result<usize, AllocError> {
        let shard = own.map_or(0, |own| own.0.shard());
        let mut taken = None;
        loop {
            if let Some(block) = taken {
                self.count_directly(own, 0, CLASSES[class].size as usize);
                return Ok(block);
            }
            let listed = self.slabs.lease_listed(class, shard);
            let leased = match listed.or_else(|| self.slabs.lease_foreign(class, shard)) {
                Some(leased) => leased,
                None => {
                    let request = slab_request(CLASSES[class].order.into(), false);
                    self.lease_new(self.buffered().allocate(request)?.addr.get(), class, shard)?
                }
            };
            // SAFETY: a slab that has emptied is ours to dispose of.
            let mut emptied = |start, order| unsafe { self.release_slab(start, order) };
            self.slabs.take(leased, 1, false, |block, _| taken = Some(block), &mut emptied);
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
            own.with_stash(|stash| {
                let filled = own.0.bins.filled(bin).len();
                if filled == usize::from(CLASSES[class].cached) {
                    let count = if bin < CLASS_COUNT { CLASSES[class].batch() } else { filled };
                    self.flush(own, stash, bin, count);
                }
                // SAFETY: `filled` has checked the bin's number, and the caller gives the block up.
                unsafe { own.push(bin, block) }
            })
        });
        if cached != Some(true) {
            // SAFETY: the caller gives the block up, and a slab that empties is ours to dispose of.
            unsafe {
                self.slabs
                    .give(class, 1, |_| block, &mut |start, order| self.release_slab(start, order))
            };
            self.count_directly(own, CLASSES[class].size as usize, 0);
        }
        own.inspect(|&own| self.publish_if_due(own));
    }

    /// Gives the `count` oldest blocks of a bin back to their slabs. `stash` stands for the claim.
    #[inline]
    pub(super) fn flush(&self, own: Owned<'_>, stash: &mut Stash, bin: usize, count: usize) {
        let (bins, class) = (&own.0.bins, class_of(bin));
        let filled = bins.filled(bin);
        let count = count.min(filled.len());
        // SAFETY: this is the owner with the claim, so the slots are its own, and their blocks are
        // free and of this class. They leave the bin before anything else can look at it.
        unsafe {
            let mut emptied = |start, order| stash.spares.push(start, order, &self.layers);
            self.slabs.give(class, count, |index| bins.read(filled.start + index), &mut emptied);
            bins.keep_only(bin, filled.start + count..filled.end);
        }
        own.add_moved(-((count * CLASSES[class].size as usize) as isize));
    }

    /// Lets go of every kept slab, and releases every empty one and every large block.
    pub(super) fn empty_stash(&self, stash: &mut Stash) {
        // SAFETY: a slab that has emptied is ours to dispose of.
        let mut emptied = |start, order| unsafe { stash.spares.push(start, order, &self.layers) };
        for id in &mut stash.slabs {
            if let Some(leased) = self.slabs.kept(core::mem::take(id)) {
                self.slabs.take(leased, 0, false, |_, _| (), &mut emptied);
            }
        }
        stash.spares.release_all(&self.layers);
        stash.recent.release_all(&self.layers);
    }

    /// # Safety
    ///
    /// `start` is an empty slab of this order, which the caller gives up.
    unsafe fn release_slab(&self, start: usize, order: usize) {
        // SAFETY: every slab is a block of this size from the buffer.
        unsafe { self.buffered().release(Block::new(Addr::new(start), UNIT << order)) };
        self.layers.wake_waiters();
    }
}
