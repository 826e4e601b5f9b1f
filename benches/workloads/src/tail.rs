//! The slowest single calls.
//!
//! A block is written after its call is timed, so a page fault counts only where the allocator
//! itself takes it. Time for which the thread was descheduled counts too.

use std::sync::mpsc;
use std::{mem, thread};

use crate::histogram::Histogram;
use crate::{Rng, Workload, report};

pub const WORKLOADS: &[Workload] = &[
    ("steady-small", || steady(100_000, 2_000_000, 3, 10)),
    ("steady-mixed", || steady(2000, 1_000_000, 4, 20)),
    ("waves", waves),
    ("hand-over", hand_over),
];

fn allocate(times: &mut Histogram, size: usize) -> Vec<u8> {
    let mut block = times.time(|| Vec::with_capacity(size));
    block.push(1);
    block
}

fn free(times: &mut Histogram, block: Vec<u8>) -> u64 {
    let size = block.capacity() as u64;
    times.time(|| drop(block));
    size
}

fn report_tails(allocs: &Histogram, frees: &Histogram) {
    for (call, times) in [("alloc", allocs), ("free", frees)] {
        report(&format!("{call}, 99.99th percentile, µs"), times.tail_nanos(10_000) as f64 / 1e3);
        report(&format!("{call}, maximum, µs"), times.max_nanos() as f64 / 1e3);
    }
}

/// Replaces `live` blocks of `2^low..2^high` bytes in random order.
fn steady(live: usize, steps: usize, low: usize, high: usize) -> u64 {
    let (mut allocs, mut frees, mut rng) = (Histogram::new(), Histogram::new(), Rng::new(30));
    let mut slots: Vec<_> = (0..live).map(|_| allocate(&mut allocs, rng.size(low, high))).collect();
    let mut freed = 0;
    for _ in 0..steps {
        let block = allocate(&mut allocs, rng.size(low, high));
        freed += free(&mut frees, mem::replace(&mut slots[rng.below(live)], block));
    }
    report_tails(&allocs, &frees);
    freed
}

/// Grows to about 200 MiB and frees it all, four times, so that calls map and purge.
fn waves() -> u64 {
    let (mut allocs, mut frees, mut rng) = (Histogram::new(), Histogram::new(), Rng::new(31));
    let (mut blocks, mut freed) = (Vec::with_capacity(500_000), 0);
    for _ in 0..4 {
        blocks.extend((0..500_000).map(|_| allocate(&mut allocs, rng.size(4, 11))));
        freed += blocks.drain(..).map(|block| free(&mut frees, block)).sum::<u64>();
    }
    report_tails(&allocs, &frees);
    freed
}

/// One thread allocates and another frees.
fn hand_over() -> u64 {
    let (send, receive) = mpsc::sync_channel::<Vec<Vec<u8>>>(64);
    let consumer = thread::spawn(move || {
        let mut frees = Histogram::new();
        (receive.iter().flatten().map(|block| free(&mut frees, block)).sum(), frees)
    });
    let (mut allocs, mut rng) = (Histogram::new(), Rng::new(32));
    for _ in 0..2000 {
        send.send((0..1000).map(|_| allocate(&mut allocs, rng.size(4, 11))).collect()).unwrap();
    }
    drop(send);
    let (freed, frees) = consumer.join().unwrap();
    report_tails(&allocs, &frees);
    freed
}
