//! Every thread does the same work, so a time that grows with the threads is contention.

use std::hint::black_box;
use std::mem;
use std::sync::{Barrier, Mutex};

use crate::{Chain, Rng, Workload, on_threads};

pub const WORKLOADS: &[Workload] = &[
    ("own-small", || own(10_000, 1_500_000, 3, 10)),
    ("own-medium", || own(1000, 800_000, 10, 14)),
    ("own-mid", || own(48, 200_000, 14, 20)),
    ("own-large", || own(4, 20_000, 20, 23)),
    ("passed-small", || passed(8000, 100, 4, 9)),
    ("passed-mid", || passed(64, 1000, 14, 19)),
    ("chains", chains),
    ("phases", phases),
    ("doubling", doubling),
];

/// The second argument of the command line, or else the number of processors.
fn thread_count() -> usize {
    match std::env::args().nth(2) {
        Some(count) => count.parse().expect("the second argument is a number of threads"),
        None => std::thread::available_parallelism().map_or(1, Into::into),
    }
}

/// Keeps every thread alive until the last is done, as on a machine with a core for each.
fn side_by_side(work: impl Fn(usize, &mut Rng) -> u64 + Sync) -> u64 {
    let all = Barrier::new(thread_count());
    on_threads(thread_count(), |index| {
        drop(started(1));
        all.wait();
        let checksum = work(index, &mut Rng::new(70 + index as u64));
        all.wait();
        checksum
    })
}

/// A vector of this capacity with one byte in it.
fn started(capacity: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(capacity);
    bytes.push(capacity as u8);
    black_box(bytes)
}

fn first_byte(bytes: Vec<u8>) -> u64 {
    bytes.first().copied().unwrap_or(0).into()
}

/// Each thread has `live` blocks of `2^low..2^high` bytes, and replaces them at random.
fn own(live: usize, replacements: usize, low: usize, high: usize) -> u64 {
    side_by_side(|_, rng| {
        let mut blocks = vec![Vec::new(); live];
        let mut replace = || {
            let new = started(rng.size(low, high));
            mem::replace(&mut blocks[rng.below(live)], new).capacity() as u64
        };
        (0..replacements).map(|_| replace()).sum()
    })
}

/// In each round a thread fills a tray, and then frees what its neighbour has put on another.
fn passed(blocks: usize, rounds: usize, low: usize, high: usize) -> u64 {
    let count = thread_count();
    let trays: Vec<[Mutex<Vec<Vec<u8>>>; 2]> = (0..count).map(|_| Default::default()).collect();
    let all = Barrier::new(count);
    side_by_side(|index, rng| {
        let round = |round: usize| {
            let filled = (0..blocks).map(|_| started(rng.size(low, high)));
            trays[index][round % 2].lock().unwrap().extend(filled);
            all.wait();
            let mut neighbours = trays[(index + 1) % count][round % 2].lock().unwrap();
            neighbours.drain(..).map(first_byte).sum::<u64>()
        };
        (0..rounds).map(round).sum()
    })
}

/// Each thread builds long linked lists and drops them.
fn chains() -> u64 {
    side_by_side(|_, _| (0..30).map(|_| black_box(Chain::of(3 << 20, || 24)).bytes() as u64).sum())
}

/// Each thread fills 16 MiB with one size and frees it all, so that slabs keep coming and going.
fn phases() -> u64 {
    side_by_side(|_, rng| {
        let phase = |_| {
            let size = rng.size(6, 13);
            let blocks: Vec<_> = (0..(16 << 20) / size).map(|_| started(size)).collect();
            blocks.into_iter().map(first_byte).sum::<u64>()
        };
        (0..40).map(phase).sum()
    })
}

/// Each thread grows two vectors in turn, from nothing to at most 4 MiB.
fn doubling() -> u64 {
    side_by_side(|_, rng| {
        let round = |_| {
            let mut pair = [Vec::new(), Vec::new()];
            for step in 0..rng.size(4, 14) {
                pair[step % 2].extend([step as u8; 512]);
            }
            black_box(pair).map(|bytes| bytes.len() as u64).iter().sum::<u64>()
        };
        (0..600).map(round).sum()
    })
}
