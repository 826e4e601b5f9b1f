//! The queue: who is served, who is held back, and who is refused.

use crate::block::Block;
use crate::harness::{Case, case, wait_until};
use crate::limit::fill_to;
use crate::{HEAP, KIB, MIB};
use millpond::Pressure;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Barrier, mpsc};
use std::thread;
use std::time::{Duration, Instant};

pub fn cases() -> Vec<Case> {
    let cases = [
        case(a_large_waiter_outlasts_churn_in_large_blocks),
        case(a_large_waiter_outlasts_churn_in_small_blocks),
        case(a_holder_may_allocate_on_its_way_to_freeing),
        case(a_hopeless_waiter_stops_nobody_for_good),
        case(the_thread_that_fills_the_heap_is_refused_first),
        case(the_thread_that_fills_the_heap_is_refused_first).env("MILLPOND_BYPASS", "1"),
        case(a_producer_is_not_taken_for_the_hog).pooled(),
        case(many_waiters_are_each_refused_once),
        #[cfg(target_os = "linux")]
        case(a_waiter_sleeps_whatever_it_lacks).pooled().native(),
        #[cfg(target_os = "linux")]
        case(a_refusal_costs_no_more_in_a_larger_heap).pooled().native(),
    ];
    cases.map(|case| case.env("MILLPOND_REFUSAL_REPORT", "off")).into()
}

fn wait_for_a_waiter() {
    wait_until(|| HEAP.pressure() == Pressure::Critical);
}

/// Workers hold three quarters of the limit, and take back at once what they free.
fn outlast_churn(size: usize) {
    const WORKERS: usize = 24;
    let (is_over, holding) = (AtomicBool::new(false), AtomicUsize::new(0));
    HEAP.set_retry(Duration::MAX);
    thread::scope(|scope| {
        for _ in 0..WORKERS {
            scope.spawn(|| {
                let mut blocks = Block::many(size, MIB);
                holding.fetch_add(1, Relaxed);
                while !is_over.load(Relaxed) {
                    thread::sleep(Duration::from_millis(fastrand::u64(10..30)));
                    blocks.clear();
                    blocks.extend((0..MIB / size).map(|_| Block::try_new(size, 8).unwrap()));
                }
            });
        }
        wait_until(|| holding.load(Relaxed) == WORKERS);
        HEAP.set_limit(Some(32 * MIB));
        (0..3).for_each(|_| Block::filled(20 * MIB).check());
        is_over.store(true, Relaxed);
    });
    assert_eq!(HEAP.stats().num_failures, 0);
}

fn a_large_waiter_outlasts_churn_in_large_blocks() {
    outlast_churn(MIB);
}

fn a_large_waiter_outlasts_churn_in_small_blocks() {
    outlast_churn(4 * KIB);
}

fn a_holder_may_allocate_on_its_way_to_freeing() {
    let held = Block::filled(30 * MIB);
    HEAP.set_retry(Duration::MAX);
    HEAP.set_limit(Some(64 * MIB));
    let holder = thread::spawn(move || {
        wait_for_a_waiter();
        drop((Block::many(700, 2 * MIB), Block::filled(10 * MIB), held));
    });
    Block::filled(40 * MIB).check();
    holder.join().unwrap();
}

fn a_hopeless_waiter_stops_nobody_for_good() {
    let _held = Block::filled(30 * MIB);
    HEAP.set_retry(Duration::MAX);
    HEAP.set_limit(Some(64 * MIB));
    let waiter = thread::spawn(|| Block::filled(40 * MIB).check());
    wait_for_a_waiter();
    for size in [100, 9 * KIB, MIB] {
        Block::many(size, 4 * MIB).iter().for_each(Block::check);
    }
    assert!(Block::try_new(65 * MIB, 8).is_none() && !waiter.is_finished());
    HEAP.set_limit(None);
    waiter.join().unwrap();
}

/// The bystander starts to wait first, so its time runs out first. The hog has no deadline at all.
fn refuse_the_hog(bystanders_past: fn()) {
    let step = Barrier::new(2);
    thread::scope(|scope| {
        scope.spawn(|| {
            bystanders_past();
            step.wait();
            step.wait();
            // On a loaded machine the hog can be late, which no order of refusals could mend.
            while Block::try_new(2 * MIB, 8).is_none() {
                HEAP.set_retry(Duration::from_millis(300));
            }
            step.wait();
        });
        step.wait();
        let mut blocks = fill_to(32 * MIB, 4 * KIB);
        HEAP.set_retry(Duration::from_millis(300));
        step.wait();
        wait_for_a_waiter();
        HEAP.set_retry(Duration::MAX);
        assert!(Block::try_new(2 * MIB, 8).is_none());
        blocks.clear();
        step.wait();
    });
}

fn the_thread_that_fills_the_heap_is_refused_first() {
    refuse_the_hog(|| (0..200).for_each(|_| drop(Block::filled(MIB))));
}

/// It has allocated far more than it has freed, since another thread frees for it.
fn a_producer_is_not_taken_for_the_hog() {
    refuse_the_hog(|| {
        let (sender, receiver) = mpsc::sync_channel::<Block>(0);
        let consumer = thread::spawn(move || receiver.iter().count());
        (0..100).for_each(|_| sender.send(Block::filled(MIB)).unwrap());
        drop(sender);
        consumer.join().unwrap();
    });
}

fn many_waiters_are_each_refused_once() {
    const WAITERS: u64 = 100;
    let (step, deadline) = (Barrier::new(WAITERS as usize + 1), Duration::from_millis(200));
    thread::scope(|scope| {
        for _ in 0..WAITERS {
            scope.spawn(|| {
                drop(Block::filled(8));
                step.wait();
                step.wait();
                let start = Instant::now();
                let is_right = Block::try_new(2 * MIB, 8).is_none() && start.elapsed() >= deadline;
                step.wait();
                step.wait();
                assert!(is_right);
            });
        }
        step.wait();
        let _blocks = fill_to(32 * MIB, 256 * KIB);
        HEAP.reset_stats();
        HEAP.set_retry(deadline);
        step.wait();
        step.wait();
        let (stats, pressure) = (HEAP.stats(), HEAP.pressure());
        HEAP.set_limit(None);
        step.wait();
        assert_eq!((stats.num_retries, stats.num_failures), (WAITERS, WAITERS));
        assert_eq!(pressure, Pressure::High);
    });
}

/// The limit rises by less than a table of records, so some waits have a slab and no record for it.
/// A waiter that woke itself would never block.
#[cfg(target_os = "linux")]
fn a_waiter_sleeps_whatever_it_lacks() {
    let blocks_so_far = || {
        // SAFETY: an `rusage` is plain integers, and the kernel writes one.
        unsafe {
            let mut usage: libc::rusage = std::mem::zeroed();
            libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
            usage.ru_nvcsw
        }
    };
    crate::harness::add_idle_thread();
    let mut blocks = Vec::with_capacity(64 * KIB);
    let start = HEAP.stats().bytes_held;
    let mut sleeps = |step: usize| {
        HEAP.set_retry(Duration::ZERO);
        HEAP.set_limit(Some(start + step * 20 * KIB));
        Block::exhaust(64, &mut blocks);
        // A thread that is kept off the CPU for all of its wait has no need to block.
        [3, 30, 300].into_iter().any(|millis| {
            let before = blocks_so_far();
            HEAP.set_retry(Duration::from_millis(millis));
            Block::exhaust(64, &mut blocks);
            blocks_so_far() != before
        })
    };
    let spinning = (1..=150).filter(|&step| !sleeps(step)).count();
    HEAP.set_limit(None);
    assert_eq!(spinning, 0);
}

/// The least CPU time of many refusals does not depend on the machine's load. A walk over the slabs
/// or the holes would multiply it by about the ratio of the heaps.
#[cfg(target_os = "linux")]
fn a_refusal_costs_no_more_in_a_larger_heap() {
    let cheapest_refusal = |size: usize, limit: usize| {
        // Every other one is freed, and leaves a hole that is too small for what follows.
        let mut between: Vec<_> =
            (0..limit / (80 * KIB)).map(|_| Block::try_new(20 * KIB, 8)).collect();
        between.iter_mut().step_by(2).for_each(|block| *block = None);
        let mut blocks = Vec::with_capacity(limit / size);
        HEAP.set_limit(Some(limit));
        let refill = |_| {
            blocks.extend(std::iter::from_fn(|| Block::try_new(size, 8)));
            let before = crate::os::thread_cpu_time();
            let last = Block::try_new(size, 8);
            let cost = crate::os::thread_cpu_time() - before;
            (0..10).for_each(|_| drop(blocks.swap_remove(fastrand::usize(..blocks.len()))));
            last.is_none().then_some(cost)
        };
        let cheapest = (0..100).filter_map(refill).min().unwrap();
        HEAP.set_limit(None);
        cheapest
    };
    HEAP.set_retry(Duration::ZERO);
    for size in [2 * KIB, 50 * KIB] {
        let [small, large] = [8 * MIB, 256 * MIB].map(|limit| cheapest_refusal(size, limit));
        assert!(large < 3 * small, "for {size} bytes, {small:?} became {large:?}");
    }
}
