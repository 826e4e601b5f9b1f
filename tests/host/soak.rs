//! Mixed sizes and short-lived threads under a limit. `SOAK_SECONDS` sets the length.

use crate::block::Block;
use crate::harness::{Case, case};
use crate::os::resident;
use crate::stress::random_size;
use crate::{HEAP, MIB};
use fastrand::Rng;
use std::time::{Duration, Instant};
use std::{env, thread};

const LIMIT: usize = 128 * MIB;
const LIVE_FOR_EACH_THREAD: usize = 24 * MIB;
const TENTHS: u32 = 10;

pub fn cases() -> Vec<Case> {
    let soak = case(the_footprint_stays_flat).pooled().native().judged(|outcome| {
        outcome.assert_success();
        if env::var_os("SOAK_SECONDS").is_some() {
            println!("\n{}", outcome.output);
        }
    });
    vec![soak]
}

fn churn(blocks: &mut Vec<Block>, rng: &mut Rng) {
    let mut live: usize = blocks.iter().map(|block| block.span().len()).sum();
    for _ in 0..3000 {
        let size = random_size(rng).min(2 * MIB);
        while live + size > LIVE_FOR_EACH_THREAD {
            let block = blocks.swap_remove(rng.usize(..blocks.len()));
            block.check();
            live -= block.span().len();
        }
        blocks.push(Block::filled(size));
        live += size;
    }
}

fn the_footprint_stays_flat() {
    let seconds = env::var("SOAK_SECONDS").map_or(4, |text| text.parse().expect("whole seconds"));
    HEAP.set_limit(Some(LIMIT));
    let (mut sets, mut rng) = (<[Vec<Block>; 4]>::default(), Rng::with_seed(9));
    let mut round = || {
        thread::scope(|scope| {
            for (blocks, mut rng) in sets.iter_mut().map(|blocks| (blocks, rng.fork())) {
                scope.spawn(move || churn(blocks, &mut rng));
            }
        });
        resident()
    };
    (0..10).for_each(|_| _ = round());
    let peaks = [(); TENTHS as usize].map(|()| {
        let (start, mut peak) = (Instant::now(), round());
        while start.elapsed() < Duration::from_secs(seconds) / TENTHS {
            peak = peak.max(round());
        }
        let stats = HEAP.stats();
        println!("peak resident {} MiB after {} allocations", peak / MIB, stats.num_allocs);
        peak
    });
    let [early, late] = [&peaks[..5], &peaks[5..]].map(|half| *half.iter().max().unwrap());
    assert!(late <= early + early / 16 && late <= LIMIT + 16 * MIB, "from {early} to {late}");
    assert!(HEAP.stats().num_failures == 0 && HEAP.stats().max_bytes_held <= LIMIT);
}
