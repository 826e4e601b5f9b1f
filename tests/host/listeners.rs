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
        case(they_hear_of_one_block_that_passes_the_threshold),
        case(they_hear_again_while_pressure_lasts),
        case(they_hear_the_shortfall_of_a_new_block),
        case(they_hear_the_shortfall_of_a_resize).pooled().only_if(cfg!(target_os = "linux")),
        case(they_hear_the_shortfall_of_a_resize).env("MILLPOND_BYPASS", "1"),
        case(free_blocks_in_slabs_are_no_pressure_below_the_brim).pooled(),
        case(one_can_be_added_to_a_full_heap),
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

fn they_hear_of_one_block_that_passes_the_threshold() {
    HEAP.set_limit(Some(100 * MIB));
    let _guard = HEAP.on_pressure(hear);
    let _block = Block::try_new(90 * MIB, 8).unwrap();
    wait_until(|| HEARD.load(Relaxed) != 0);
    assert!((5 * MIB..10 * MIB).contains(&HEARD.load(Relaxed)));
}

fn they_hear_again_while_pressure_lasts() {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    let _blocks = Block::many(MIB, 29 * MIB);
    HEAP.set_limit(Some(32 * MIB));
    let _guard = HEAP.on_pressure(|_| _ = CALLS.fetch_add(1, Relaxed));
    wait_until(|| CALLS.load(Relaxed) >= 4);
}

/// What listeners first hear of `request`, which 40 MiB in use leave 10 MiB too little room for.
fn assert_shortfall_is_heard(request: impl FnOnce() -> bool) {
    HEAP.set_limit(Some(64 * MIB));
    HEAP.set_retry(Duration::MAX);
    let _guard = HEAP.on_pressure(|wanted| {
        _ = HEARD.compare_exchange(0, wanted, Relaxed, Relaxed);
        HEAP.set_limit(None);
    });
    assert!(request());
    assert!((10 * MIB..14 * MIB).contains(&HEARD.load(Relaxed)), "{HEARD:?}");
}

fn they_hear_the_shortfall_of_a_new_block() {
    let _other = Block::filled(40 * MIB);
    assert_shortfall_is_heard(|| Block::try_new(34 * MIB, 8).is_some());
}

fn they_hear_the_shortfall_of_a_resize() {
    let (mut block, _other) = (Block::filled(26 * MIB), Block::filled(14 * MIB));
    assert_shortfall_is_heard(|| block.try_resize(60 * MIB));
}

fn free_blocks_in_slabs_are_no_pressure_below_the_brim() {
    let mut blocks = Block::many(512, 32 * MIB);
    HEAP.trim();
    HEAP.set_limit(Some(HEAP.stats().bytes_held / 93 * 100));
    assert_eq!(HEAP.pressure(), Pressure::High);
    let mut keeps = [true, false].into_iter().cycle();
    blocks.retain(|_| keeps.next().unwrap());
    assert_eq!(HEAP.pressure(), Pressure::Normal);
    HEAP.trim();
    HEAP.set_limit(Some(HEAP.stats().bytes_held));
    let at_the_brim = HEAP.pressure();
    HEAP.set_limit(None);
    assert_eq!(at_the_brim, Pressure::High);
}

fn one_can_be_added_to_a_full_heap() {
    let _blocks = crate::limit::fill_to(16 * MIB, 4 * KIB);
    let captured = [7_u8; 64 * KIB];
    let _guard = HEAP.on_pressure(move |wanted| hear(wanted + usize::from(captured[wanted % 2])));
    wait_until(|| HEARD.load(Relaxed) != 0);
}
