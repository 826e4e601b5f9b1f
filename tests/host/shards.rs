//! Many threads, each with a cache and a shard, use little more memory than one.

use crate::block::Block;
use crate::harness::{Case, case};
use crate::{HEAP, KIB, MIB, os};
use std::sync::{Barrier, Mutex};
use std::thread;
use std::time::Duration;

pub fn cases() -> Vec<Case> {
    let cases = [
        case(threads_that_take_turns_share_one_spike).env("MILLPOND_PURGE_DELAY", "600s"),
        case(any_thread_can_have_all_of_the_limit).env("MILLPOND_REFUSAL_REPORT", "off"),
        case(the_caches_of_many_threads_are_bounded_together).env("MILLPOND_PURGE_DELAY", "600s"),
        case(the_records_of_ended_threads_leave_room),
        case(shards_leave_address_space_for_stacks),
    ];
    cases.map(|case| case.pooled().native()).into()
}

/// Runs `work` on `count` threads, all of which live until `then` has returned.
fn with_threads(count: usize, work: impl Fn(usize) + Sync, then: impl FnOnce()) {
    let all = Barrier::new(count + 1);
    thread::scope(|scope| {
        for index in 0..count {
            let (work, all) = (&work, &all);
            let body = move || (work(index), all.wait(), all.wait());
            thread::Builder::new().stack_size(128 * KIB).spawn_scoped(scope, body).unwrap();
        }
        all.wait();
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(then));
        all.wait();
        result.unwrap();
    });
}

/// Runs `work` on four threads, one after another, `rounds` times.
fn in_turns(rounds: usize, work: impl Fn(usize) + Sync) {
    let all = Barrier::new(4);
    let take_turns = |index| {
        for turn in 0..4 * rounds {
            if turn % 4 == index {
                work(turn);
            }
            all.wait();
        }
    };
    with_threads(4, take_turns, || ());
}

fn threads_that_take_turns_share_one_spike() {
    in_turns(100, |_| drop([(); 128].map(|()| Block::try_new(500 * KIB, 8).unwrap())));
    let peak = HEAP.stats().max_bytes_held;
    assert!(peak <= 128 * MIB, "{peak} for spikes of 64 MiB");
}

fn any_thread_can_have_all_of_the_limit() {
    let (blocks, least) = (Mutex::new(Vec::with_capacity(32 * KIB)), Mutex::new(usize::MAX));
    HEAP.set_retry(Duration::from_millis(20));
    HEAP.set_limit(Some(HEAP.stats().bytes_held + 32 * MIB));
    in_turns(3, |turn| {
        let (size, mut blocks) = ([2 * KIB, 100 * KIB, MIB][turn % 3], blocks.lock().unwrap());
        Block::exhaust(size, &mut blocks);
        let (obtained, mut least) = (blocks.drain(..).count() * size, least.lock().unwrap());
        *least = obtained.min(*least);
    });
    assert!(*least.lock().unwrap() >= 28 * MIB, "{least:?}");
}

fn the_caches_of_many_threads_are_bounded_together() {
    let busy = |index| {
        let mut rng = fastrand::Rng::with_seed(index as u64);
        let mut block = || Block::try_new(rng.usize(1..=2 << rng.clone().u32(3..18)), 8).unwrap();
        (0..6).for_each(|_| drop([(); 100].map(|()| block())));
    };
    let (turn, cpus) = (Mutex::new(()), thread::available_parallelism().unwrap().get());
    let bounded = || {
        let held = HEAP.stats().bytes_held;
        assert!(held <= (96 + 4 * cpus) * MIB, "{held}");
    };
    let all = Barrier::new(400);
    let work = |index| {
        drop((Block::filled(100), all.wait()));
        drop((turn.lock(), busy(index)));
    };
    with_threads(400, work, bounded);
}

fn the_records_of_ended_threads_leave_room() {
    with_threads(600, |_| drop(Block::filled(100)), || ());
    HEAP.trim();
    HEAP.set_limit(Some(12 * MIB));
    drop(Block::filled(6 * MIB));
}

fn shards_leave_address_space_for_stacks() {
    let before = os::address_space();
    os::cap_address_space(before.saturating_add(MIB.saturating_mul(4096)));
    // SAFETY: it only sets a number. Each arena of glibc's would take 64 MiB of addresses.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1)
    };
    let kept = Mutex::new(Vec::new());
    let modest = || assert!(os::address_space() < before + 96 * MIB, "{}", os::address_space());
    with_threads(4, |_| kept.lock().unwrap().push(Block::filled(6 * MIB)), modest);
}
