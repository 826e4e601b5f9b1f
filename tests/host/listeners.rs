//! `on_pressure` and `pressure`.

use crate::block::Block;
use crate::harness::{Case, case, wait_until};
use crate::{HEAP, KIB, MIB};
use millpond::Pressure;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Barrier, Mutex};
use std::thread;
use std::time::Duration;

pub fn cases() -> Vec<Case> {
    vec![
        case(they_hear_of_the_soft_threshold_before_anyone_waits),
        case(they_hear_of_the_soft_threshold_before_anyone_waits).env("MILLPOND_BYPASS", "1"),
        case(one_that_sheds_serves_the_waiter_from_another_thread),
        case(one_that_needs_the_waiters_lock_costs_a_time_out),
        case(one_that_panics_or_allocates_harms_nothing),
        case(a_dropped_guard_ends_the_calls),
        case(what_sleeping_threads_keep_is_no_pressure)
            .pooled()
            .only_if(!cfg!(target_os = "macos"))
            .env("MILLPOND_PURGE_THREAD", "off"),
    ]
}

static HEARD: AtomicUsize = AtomicUsize::new(0);

fn hear(wanted: usize) {
    HEARD.store(wanted, Relaxed);
}

fn they_hear_of_the_soft_threshold_before_anyone_waits() {
    HEAP.set_limit(Some(100 * MIB));
    let _guard = HEAP.on_pressure(hear);
    let _below = Block::many(MIB, 80 * MIB);
    assert_eq!((HEAP.pressure(), HEARD.load(Relaxed)), (Pressure::Normal, 0));
    let above = Block::many(4 * KIB, 8 * MIB);
    assert_eq!(HEAP.pressure(), Pressure::High);
    wait_until(|| HEARD.load(Relaxed) != 0);
    drop(above);
    assert_eq!((HEAP.pressure(), HEAP.stats().num_retries), (Pressure::Normal, 0));
}

/// A server that sheds load at `High` makes no request, so nothing else would reclaim.
fn what_sleeping_threads_keep_is_no_pressure() {
    let asleep = &*Box::leak(Box::new(Barrier::new(33)));
    for _ in 0..32 {
        thread::spawn(move || {
            (1..=64).for_each(|step| drop(Block::many(step * 256, 64 * KIB)));
            drop(Block::many(256 * KIB, 512 * KIB));
            asleep.wait();
            thread::park();
        });
    }
    asleep.wait();
    HEAP.set_limit(Some(HEAP.stats().bytes_held + MIB));
    assert_eq!((HEAP.pressure(), HEAP.stats().num_retries), (Pressure::Normal, 0));
}

type Cache = Arc<Mutex<Vec<Block>>>;

/// A cache that stays below the soft threshold, and a listener that empties it.
fn cache_that_sheds() -> (Cache, millpond::PressureGuard) {
    HEAP.set_limit(Some(64 * MIB));
    let cache = Arc::new(Mutex::new(Block::many(2 * KIB, 40 * MIB)));
    let (shared, main) = (Arc::clone(&cache), thread::current().id());
    let guard = HEAP.on_pressure(move |wanted| {
        assert_ne!(thread::current().id(), main);
        shared.lock().unwrap().clear();
        hear(wanted);
    });
    (cache, guard)
}

fn one_that_sheds_serves_the_waiter_from_another_thread() {
    let _cache = cache_that_sheds();
    HEAP.set_retry(Duration::MAX);
    let _block = Block::filled(30 * MIB);
    wait_until(|| HEARD.load(Relaxed) != 0);
    assert_eq!(HEAP.stats().num_failures, 0);
}

fn one_that_needs_the_waiters_lock_costs_a_time_out() {
    let (cache, _guard) = cache_that_sheds();
    HEAP.set_retry(Duration::from_millis(50));
    let locked = cache.lock().unwrap();
    assert!(Block::try_new(30 * MIB, 8).is_none());
    drop(locked);
    wait_until(|| HEARD.load(Relaxed) >= 30 * MIB);
    Block::filled(30 * MIB).check();
}

fn one_that_panics_or_allocates_harms_nothing() {
    std::panic::set_hook(Box::new(|_| ()));
    let _panics = HEAP.on_pressure(|_| panic!("a listener's bug"));
    let _allocates = HEAP.on_pressure(|_| drop(Block::many(500, 100 * KIB)));
    let (cache, _guard) = cache_that_sheds();
    HEAP.set_retry(Duration::MAX);
    for _ in 0..3 {
        Block::filled(30 * MIB).check();
        wait_until(|| cache.lock().unwrap().is_empty());
        let refill = Block::many(MIB, 40 * MIB);
        *cache.lock().unwrap() = refill;
    }
    assert_eq!(HEAP.stats().num_failures, 0);
}

fn a_dropped_guard_ends_the_calls() {
    static HEARD_AFTER_DROP: AtomicUsize = AtomicUsize::new(0);
    drop(HEAP.on_pressure(|wanted| HEARD_AFTER_DROP.store(wanted, Relaxed)));
    let _later = HEAP.on_pressure(hear);
    let _blocks = Block::many(MIB, 30 * MIB);
    HEAP.set_limit(Some(34 * MIB));
    wait_until(|| HEARD.load(Relaxed) != 0);
    assert_eq!(HEARD_AFTER_DROP.load(Relaxed), 0);
}
