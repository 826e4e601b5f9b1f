//! The feature `profile`: choosing which allocations are sampled.
//!
//! The fast path already counts the allocations of each class, so a class is sampled by giving its
//! bin an *alarm*: the count at which a pop fails and comes here. Blocks that pass no bin are
//! sampled by their bytes.

use super::calls::{Calls, Contents};
use crate::accounts::samples::{self, Marked, strata::Strata};
use crate::host::geometry::{CLASS_COUNT, CLASSES, class_for};
use crate::host::heap::Owned;
use crate::host::{HEAP, follow_resident, is_bypassed, thread};
use core::alloc::Layout;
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

/// Starts a run, and makes the next allocation of each class, on every thread, come here.
pub(crate) fn start(interval: u32) {
    samples::start(interval);
    follow_resident();
    HEAP.caches().for_each(|cache| cache.ring_alarms());
}

/// Decides on a block that was just granted.
#[inline]
fn consider(addr: usize, size: usize, align: usize) {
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

pub(crate) struct Sampled<C>(C);

// SAFETY: blocks come from `C` and go back to it unchanged.
unsafe impl<C: Calls> Calls for Sampled<C> {
    #[inline(always)]
    fn allocate(layout: Layout, contents: Contents) -> *mut u8 {
        let block = C::allocate(layout, contents);
        if !block.is_null() {
            consider(block.addr(), layout.size(), layout.align());
        }
        block
    }

    #[inline(always)]
    unsafe fn release(block: *mut u8, layout: Layout) {
        samples::take(block.addr());
        // SAFETY: as the caller promises.
        unsafe { C::release(block, layout) }
    }

    #[inline(always)]
    unsafe fn resize(block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // Set aside first, since another thread may get the old address at once.
        let mut lifted = samples::take(block.addr());
        // SAFETY: as the caller promises.
        let moved = unsafe { C::resize(block, layout, new_size) };
        if !moved.is_null() {
            // A block that stays in its class keeps its sample, and gets no second chance of one.
            let class = class_for(layout.size(), layout.align());
            if class.is_none() || class != class_for(new_size, layout.align()) || is_bypassed() {
                consider(moved.addr(), new_size, layout.align());
                return moved;
            }
            if let Some(Marked::Sample { size, .. }) = &mut lifted {
                *size = new_size;
            }
        }
        lifted.inspect(|&lifted| _ = samples::put(block.addr(), lifted));
        moved
    }
}
