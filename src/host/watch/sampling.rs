//! The feature `profile`: choosing which allocations are sampled.
//!
//! The fast path already counts the allocations of each class, so a class is sampled by giving its
//! bin an *alarm*: the count at which a pop fails and comes here. Blocks that pass no bin are
//! sampled by their bytes.

use crate::host::geometry::{CLASS_COUNT, CLASSES, class_for};
use crate::host::heap::Owned;
use crate::host::{Call, HEAP, thread};
use crate::profile::samples::{self, Marked};
use crate::profile::{scratch, strata::Strata};
use core::cell::Cell;

/// How far off an alarm can be. While nothing is sampled it also bounds what a thread misses if it
/// sets one just as sampling starts.
const FURTHEST_ALARM: u64 = 1 << 14;

struct Sampler {
    /// The start of profiling that the rest belongs to.
    run: Cell<u32>,
    by_class: [Cell<Strata>; CLASS_COUNT],
    by_bytes: Cell<Strata>,
}

std::thread_local! {
    static SAMPLER: Sampler = const {
        Sampler {
            run: Cell::new(0),
            by_class: [const { Cell::new(Strata::UNSTARTED) }; CLASS_COUNT],
            by_bytes: Cell::new(Strata::UNSTARTED),
        }
    };
}

/// Makes the next allocation of each class, on every thread, come here.
pub(crate) fn ring_all_alarms() {
    HEAP.caches().for_each(|cache| cache.ring_alarms());
}

/// Decides on a block that was just granted.
#[inline]
pub(super) fn consider(addr: usize, size: usize, align: usize) {
    let binned = thread::existing().zip(class_for(size, align));
    if binned.is_none_or(|(own, class)| own.is_ringing(class)) {
        choose(addr, size, binned);
    }
}

#[inline(never)]
fn choose(addr: usize, size: usize, binned: Option<(Owned<'_>, usize)>) {
    let Some((run, interval)) = samples::current_run() else {
        binned.inspect(|&(own, class)| own.set_alarm(class, FURTHEST_ALARM));
        return;
    };
    let blocks_meant = SAMPLER.with(|sampler| {
        if sampler.run.replace(run) != run {
            let all = sampler.by_class.iter().chain([&sampler.by_bytes]);
            all.for_each(|strata| strata.set(Strata::UNSTARTED));
        }
        let Some((own, class)) = binned else {
            if size >= interval {
                return 1.0;
            }
            let hits = Strata::advance(&sampler.by_bytes, size as u64, interval as u64);
            return hits as f64 * interval as f64 / size as f64;
        };
        let (strata, stratum) = (&sampler.by_class[class], interval / CLASSES[class].size as usize);
        // The alarm is at the chosen allocation, or else on the way there.
        let distance = || (strata.get().gap() + 1).min(FURTHEST_ALARM);
        let hits = Strata::advance(strata, distance(), stratum.max(1) as u64);
        own.set_alarm(class, distance());
        (hits * stratum.max(1) as u64) as f64
    });
    if blocks_meant != 0.0 {
        samples::add(addr, size, blocks_meant);
    }
}

/// Serves a resize that involves the profiler's own memory, by a copy.
///
/// # Safety
///
/// `block` is live and has this size and alignment. After a result that is not null, it is not used
/// again.
pub(super) unsafe fn move_if_scratch(
    block: *mut u8,
    size: usize,
    align: usize,
    new_size: usize,
) -> Option<*mut u8> {
    if !scratch::is_on() && !matches!(samples::get(block.addr()), Some(Marked::Scratch)) {
        return None;
    }
    let moved = super::allocate(new_size, align, Call::Plain);
    if !moved.is_null() {
        // SAFETY: the blocks are distinct and both have that many bytes. The old one is given up.
        unsafe {
            core::ptr::copy_nonoverlapping(block, moved, size.min(new_size));
            super::release(block, size, align);
        }
    }
    Some(moved)
}

/// A block whose sample, if it has one, is set aside while it is resized.
pub(super) struct Resize {
    addr: usize,
    lifted: Option<Marked>,
    new_size: usize,
    align: usize,
    /// The block stays what it was, so it keeps its sample and gets no second chance of one.
    keeps_class: bool,
}

pub(super) fn begin_resize(addr: usize, size: usize, align: usize, new_size: usize) -> Resize {
    let class = class_for(size, align).filter(|_| !crate::host::route::is_bypassed());
    let keeps_class = class.is_some() && class == class_for(new_size, align);
    Resize { addr, lifted: samples::take(addr), new_size, align, keeps_class }
}

impl Resize {
    /// `moved` is the new address, unless the resize failed.
    pub(super) fn finish(mut self, moved: Option<usize>) {
        match (moved, &mut self.lifted) {
            (Some(addr), _) if !self.keeps_class => {
                return consider(addr, self.new_size, self.align);
            }
            (Some(_), Some(Marked::Sample { size, .. })) => *size = self.new_size,
            _ => {}
        }
        self.lifted.inspect(|&lifted| _ = samples::put(self.addr, lifted));
    }
}
