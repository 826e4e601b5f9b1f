//! A thread's stacks of free blocks, which another thread can empty while the owner sleeps.
//!
//! # Invariants
//!
//! 1. A bin's blocks are in the slots from `stolen` up to its top. Only the owner writes the top
//!    and the slots, with plain stores.
//! 2. A pop lowers the top, fences, and then checks the floor. A thief raises the floor, fences,
//!    and then reads the top. So a slot goes to one of them, never both. The owner's fence is the
//!    light one, which is no instruction at all.
//! 3. A push needs no such care, since a thief takes only slots below a top that it has read.
//! 4. Everything else needs the cache's claim, which owner and thief never have together.
//!
//! # Progress
//!
//! `pop` and `push` are wait-free.

use crate::host::geometry::{CLASS_COUNT, CLASSES, TINY_CLASSES};
use crate::sys::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sys::sync::{
    AtomicU16, AtomicU32, AtomicU64, UnsafeCell, array_of, const_fn, light_fence,
};
use crate::sys::unlikely;
use core::ops::Range;

/// One for each class, then an outbound one for each tiny class.
pub(crate) const BIN_COUNT: usize = CLASS_COUNT + TINY_CLASSES;
const ONE_ALLOCATION: u64 = 1 << 16;
const FROZEN: u16 = u16::MAX;

pub(super) const fn class_of(bin: usize) -> usize {
    if bin < CLASS_COUNT { bin } else { bin - CLASS_COUNT }
}

/// Each bin's first slot, and then the end. Slot 0 is not used, so that a top can be lowered.
const FIRST_SLOTS: [u16; BIN_COUNT + 1] = {
    let mut firsts = [1; BIN_COUNT + 1];
    let mut bin = 0;
    while bin < BIN_COUNT {
        firsts[bin + 1] = firsts[bin] + CLASSES[class_of(bin)].cached;
        bin += 1;
    }
    firsts
};

fn base(bin: usize) -> usize {
    FIRST_SLOTS[bin].into()
}

struct Bin {
    /// The top in the low 16 bits, and a count of allocations above, so that one store does both.
    word: AtomicU64,
    floor: AtomicU16,
    end: AtomicU16,
    /// The low bits of the word at which the profiler wants to see an allocation.
    #[cfg(feature = "profile")]
    alarm: AtomicU32,
}

#[cfg(feature = "profile")]
impl Bin {
    #[inline(always)]
    fn rings_at(&self, word: u64) -> bool {
        (word as u32).wrapping_sub(self.alarm.load(Relaxed)) as i32 >= 0
    }
}

/// All zero until `open`.
#[repr(C)]
pub(super) struct Bins {
    bins: [Bin; BIN_COUNT],
    stolen: [AtomicU16; BIN_COUNT],
    last_seen: [AtomicU32; BIN_COUNT],
    slots: [UnsafeCell<usize>; FIRST_SLOTS[BIN_COUNT] as usize],
}

// ORDERING: every store of `word` without the claim is Release and pairs with the Acquire in `top`,
// which gives a thief the slots and their blocks. The owner's loads of it are Relaxed, as it is the
// only writer. `floor` is ordered by the fences of invariant 2, `open` by the cache's id, and
// everything else by the claim. Models: `heap::reclaim_against_*`.
impl Bins {
    const_fn! {
        pub(super) fn new() -> Self {
            Self {
                bins: array_of!(Bin {
                    word: AtomicU64::new(0),
                    floor: AtomicU16::new(0),
                    end: AtomicU16::new(0),
                    #[cfg(feature = "profile")]
                    alarm: AtomicU32::new(0),
                }),
                stolen: array_of!(AtomicU16::new(0)),
                last_seen: array_of!(AtomicU32::new(0)),
                slots: array_of!(UnsafeCell::new(0)),
            }
        }
    }

    /// Sets up bins that no other thread has seen.
    pub(super) fn open(&self) {
        for (index, bin) in self.bins.iter().enumerate() {
            bin.floor.store(FIRST_SLOTS[index], Relaxed);
            self.stolen[index].store(FIRST_SLOTS[index], Relaxed);
            bin.end.store(FIRST_SLOTS[index + 1], Relaxed);
            bin.word.store(FIRST_SLOTS[index].into(), Relaxed);
        }
    }

    /// Takes the newest block, and counts an allocation. With `HEEDS_ALARM`, not at an alarm.
    ///
    /// # Safety
    ///
    /// The caller is the owner, the bins are open, and `bin` is below `BIN_COUNT`.
    #[inline(always)]
    pub(super) unsafe fn pop<const HEEDS_ALARM: bool>(&self, bin: usize) -> Option<usize> {
        // SAFETY: the caller keeps `bin` in range.
        let bin = unsafe { self.bins.get_unchecked(bin) };
        let before = bin.word.load(Relaxed);
        let after = before.wrapping_add(ONE_ALLOCATION - 1);
        #[cfg(feature = "profile")]
        if HEEDS_ALARM && bin.rings_at(after) {
            return unlikely(None);
        }
        bin.word.store(after, Release);
        light_fence();
        if (after as u16) < bin.floor.load(Relaxed) {
            bin.word.store(before, Release);
            return unlikely(None);
        }
        // SAFETY: the slot is within the bin, and by invariant 2 no thief takes it.
        Some(unsafe { self.read(usize::from(after as u16)) })
    }

    /// Adds a block, unless the bin is full.
    ///
    /// # Safety
    ///
    /// As for `pop`. The block is free, and of the bin's class.
    #[inline(always)]
    pub(super) unsafe fn push(&self, bin: usize, block: usize) -> bool {
        // SAFETY: the caller keeps `bin` in range.
        let bin = unsafe { self.bins.get_unchecked(bin) };
        let word = bin.word.load(Relaxed);
        let has_room = (word as u16) < bin.end.load(Relaxed);
        if has_room {
            // SAFETY: the slot is within the bin, and by invariant 3 no thief reads it yet.
            unsafe { self.write(usize::from(word as u16), block) };
            bin.word.store(word + 1, Release);
        }
        has_room
    }

    /// # Safety
    ///
    /// The slot exists, and the invariants give it to the caller.
    #[inline(always)]
    pub(super) unsafe fn read(&self, slot: usize) -> usize {
        // SAFETY: as the caller promises.
        unsafe { self.slots.get_unchecked(slot).with_mut(|slot| *slot) }
    }

    /// # Safety
    ///
    /// As for `read`.
    #[inline(always)]
    unsafe fn write(&self, slot: usize, block: usize) {
        // SAFETY: as the caller promises.
        unsafe { self.slots.get_unchecked(slot).with_mut(|slot| *slot = block) };
    }

    /// Fills `slots` with neighbouring blocks of `size` bytes, with `first` in the highest.
    ///
    /// # Safety
    ///
    /// As for `read`, for each slot.
    #[inline(always)]
    pub(super) unsafe fn write_run(&self, slots: Range<usize>, first: usize, size: usize) {
        let mut block = first + slots.len() * size;
        for slot in slots {
            block -= size;
            // SAFETY: as the caller promises.
            unsafe { self.write(slot, block) };
        }
    }

    fn top(&self, bin: usize) -> usize {
        usize::from(self.bins[bin].word.load(Acquire) as u16)
    }

    /// The slots that have blocks. Exact for the owner with the claim.
    pub(super) fn filled(&self, bin: usize) -> Range<usize> {
        let stolen = usize::from(self.stolen[bin].load(Relaxed));
        // A failing pop leaves the top one too low for a moment.
        stolen..self.top(bin).max(stolen)
    }

    /// Makes the blocks in `slots` the bin's only ones.
    ///
    /// # Safety
    ///
    /// The caller is the owner and has the claim. The slots are the bin's, and have free blocks.
    #[inline]
    pub(super) unsafe fn keep_only(&self, bin: usize, slots: Range<usize>) {
        let (base, count) = (base(bin), slots.len());
        if slots.start != base {
            for (to, from) in (base..).zip(slots) {
                // SAFETY: both slots are the bin's, and the claim keeps thieves out.
                unsafe { self.write(to, self.read(from)) };
            }
        }
        let word = &self.bins[bin].word;
        word.store(word.load(Relaxed) & !0xFFFF | (base + count) as u64, Relaxed);
    }

    /// The first half of a theft, for a thief with the claim. Later pops fail until `repair`.
    pub(super) fn freeze(&self, bin: usize) {
        self.bins[bin].floor.store(FROZEN, Relaxed);
    }

    pub(super) fn is_frozen(&self, bin: usize) -> bool {
        self.bins[bin].floor.load(Relaxed) == FROZEN
    }

    /// The second half, after a heavy fence. The blocks in the slots returned are the thief's.
    pub(super) fn steal(&self, bin: usize) -> Range<usize> {
        let slots = self.filled(bin);
        self.stolen[bin].store(slots.end as u16, Relaxed);
        slots
    }

    /// Undoes a freeze, and returns by how many slots the top fell.
    ///
    /// # Safety
    ///
    /// The caller is the owner and has the claim.
    pub(super) unsafe fn repair(&self, bin: usize) -> isize {
        let before = self.top(bin);
        // SAFETY: as the caller promises, and `filled` gives the slots that still have blocks.
        unsafe { self.keep_only(bin, self.filled(bin)) };
        self.stolen[bin].store(FIRST_SLOTS[bin], Relaxed);
        self.bins[bin].floor.store(FIRST_SLOTS[bin], Relaxed);
        before as isize - self.top(bin) as isize
    }

    /// The bytes below every top, stolen or not. A theft leaves it unchanged.
    pub(super) fn bytes_below_tops(&self) -> usize {
        let bytes =
            |bin| self.top(bin).saturating_sub(base(bin)) * CLASSES[class_of(bin)].size as usize;
        (0..BIN_COUNT).map(bytes).sum()
    }

    pub(super) fn allocations(&self, bin: usize) -> u64 {
        self.bins[bin].word.load(Relaxed) / ONE_ALLOCATION
    }

    /// For the owner with the claim: takes half the range out of a count that has got that far, and returns it.
    #[inline]
    pub(super) fn carry_allocations(&self, bin: usize) -> u64 {
        let word = self.bins[bin].word.load(Relaxed);
        let carry = word & 1 << 63;
        if carry != 0 {
            self.bins[bin].word.store(word - carry, Relaxed);
        }
        carry / ONE_ALLOCATION
    }

    /// For the one thief: whether the bin is as it was at the last such call.
    pub(super) fn has_been_idle(&self, bin: usize) -> bool {
        let now = self.bins[bin].word.load(Relaxed) as u32;
        self.last_seen[bin].swap(now, Relaxed) == now
    }
}

// ORDERING: Relaxed. A thread that starts the profiler may race with the owner over an alarm,
// which at worst leaves one class of one thread unsampled until its next alarm.
#[cfg(feature = "profile")]
impl Bins {
    /// Whether the last allocation, or an earlier one, has reached the alarm.
    #[inline]
    pub(super) fn is_ringing(&self, class: usize) -> bool {
        self.bins[class].rings_at(self.bins[class].word.load(Relaxed))
    }

    /// Sets the alarm for `allocations` from now, which are fewer than 2^15.
    pub(super) fn set_alarm(&self, class: usize, allocations: u64) {
        let word = (self.allocations(class) + allocations).wrapping_mul(ONE_ALLOCATION);
        self.bins[class].alarm.store(word as u32, Relaxed);
    }
}
