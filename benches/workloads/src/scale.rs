//! Pairs in which the second has ten times the live set or the threads, and ten times the work.

use std::mem;
use std::sync::{Barrier, Mutex};

use crate::{Rng, Workload, on_threads, touched};

pub const WORKLOADS: &[Workload] = &[
    ("small-1x", || live_set(300_000, 4, 9)),
    ("small-10x", || live_set(3_000_000, 4, 9)),
    ("large-1x", || live_set(1500, 14, 17)),
    ("large-10x", || live_set(15_000, 14, 17)),
    ("threads-1x", || ring(16)),
    ("threads-10x", || ring(160)),
];

fn replace(slots: &mut [Vec<u8>], rng: &mut Rng, times: usize, low: usize, high: usize) -> u64 {
    let mut replace_one = || {
        let block = touched(rng.size(low, high));
        mem::replace(&mut slots[rng.below(slots.len())], block).capacity() as u64
    };
    (0..times).map(|_| replace_one()).sum()
}

/// Allocates `live` blocks of `2^low..2^high` bytes, replaces twice as many, and frees them.
fn live_set(live: usize, low: usize, high: usize) -> u64 {
    let mut rng = Rng::new(40);
    let mut slots: Vec<_> = (0..live).map(|_| touched(rng.size(low, high))).collect();
    replace(&mut slots, &mut rng, 2 * live, low, high)
}

/// Threads that are all alive at once each churn a set of blocks, then move on to the next set.
fn ring(threads: usize) -> u64 {
    let sets: Vec<_> = (0..threads).map(|_| Mutex::new(vec![Vec::new(); 2000])).collect();
    let turn = Barrier::new(threads);
    on_threads(threads, |index| {
        let mut rng = Rng::new(index as u64);
        let mut freed = 0;
        for round in 0..10 {
            let set = &sets[(index + round) % threads];
            freed += replace(&mut set.lock().unwrap(), &mut rng, 15_000, 4, 12);
            turn.wait();
        }
        freed
    })
}
