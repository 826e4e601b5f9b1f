//! Seeded random calls, with every block's contents checked.
//!
//! `STRESS_SEED` picks other calls, and `STRESS_SCALE` multiplies their number.

use crate::block::Block;
use crate::harness::{Case, case};
use crate::{HEAP, KIB, MIB};
use fastrand::Rng;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{env, thread};

pub fn cases() -> Vec<Case> {
    vec![
        case(one_thread_against_a_shadow_map),
        case(threads_against_a_shadow_map),
        case(threads_trade_blocks),
        case(threads_trade_blocks).env("MILLPOND_PURGE_DELAY", "0"),
        case(threads_trade_blocks).env("MILLPOND_BYPASS", "1"),
        case(threads_trade_blocks).env("MILLPOND_TRACKING", "1"),
        case(threads_trade_blocks)
            .env("MILLPOND_PROFILE", "heap")
            .only_if(cfg!(feature = "profile")),
        case(threads_trade_blocks_while_one_trims),
        case(threads_trade_blocks_at_the_limit).env("MILLPOND_REFUSAL_REPORT", "off"),
    ]
}

const THREADS: u64 = 4;
const SLOTS: usize = 1000;

fn knob(name: &str) -> u64 {
    env::var(name).map_or(1, |value| value.parse().expect("a whole number"))
}

/// Mostly small, with every doubling up to 8 MiB now and then.
pub fn random_size(rng: &mut Rng) -> usize {
    let bits = match rng.u32(..1000) {
        0..700 => rng.u32(0..8),
        700..970 => rng.u32(8..14),
        970..998 => rng.u32(14..19),
        _ => rng.u32(19..23),
    };
    rng.usize(1 << bits..=2 << bits)
}

fn random_align(rng: &mut Rng) -> usize {
    1 << if rng.u32(..50) == 0 { rng.u32(..=22) } else { rng.u32(..=4) }
}

/// What the workers share. The shadow map's lock orders their calls, so some runs go without.
#[derive(Default)]
struct Stress {
    /// From the start of each live block to its end.
    shadow: Option<Mutex<BTreeMap<usize, usize>>>,
    trading_posts: [Mutex<Vec<Block>>; 4],
    expects_refusals: bool,
}

impl Stress {
    fn with_shadow() -> Self {
        Self { shadow: Some(Mutex::default()), ..Self::default() }
    }

    fn admit(&self, block: &mut Block, rng: &mut Rng) {
        if let Some(shadow) = &self.shadow {
            let (mut shadow, span) = (shadow.lock().unwrap(), block.span());
            let below = shadow.range(..span.end).next_back();
            assert!(below.is_none_or(|(_, &end)| end <= span.start), "{span:x?} on {below:x?}");
            shadow.insert(span.start, span.end);
        }
        block.fill(rng.u8(1..));
    }

    fn retire(&self, block: &Block) {
        block.check();
        if let Some(shadow) = &self.shadow {
            assert_eq!(shadow.lock().unwrap().remove(&block.span().start), Some(block.span().end));
        }
    }

    fn step(&self, blocks: &mut Vec<Block>, rng: &mut Rng) {
        let picked = rng.usize(..SLOTS);
        match rng.u32(..1000) {
            0..2 => {
                // A run of one size, which fills and empties whole slabs.
                let size = random_size(rng).min(2 * KIB);
                (blocks.len()..SLOTS).for_each(|_| self.allocate(blocks, size, 1, rng));
            }
            2..4 => blocks.drain(picked.min(blocks.len())..).for_each(|block| self.retire(&block)),
            4..14 => {
                let post = &self.trading_posts[picked % self.trading_posts.len()];
                std::mem::swap(blocks, &mut post.lock().unwrap());
            }
            _ if picked >= blocks.len() => {
                self.allocate(blocks, random_size(rng), random_align(rng), rng);
            }
            14..250 => {
                let block = &mut blocks[picked];
                let nearby = rng.usize(1..=(2 * block.span().len()).min(8 * MIB));
                self.retire(block);
                let size = if rng.bool() { nearby } else { random_size(rng) };
                assert!(block.try_resize(size) || self.expects_refusals);
                self.admit(block, rng);
            }
            _ => self.retire(&blocks.swap_remove(picked)),
        }
    }

    fn allocate(&self, blocks: &mut Vec<Block>, size: usize, align: usize, rng: &mut Rng) {
        let obtain = if rng.u32(..4) == 0 { Block::try_zeroed } else { Block::try_new };
        let Some(mut block) = obtain(size, align) else {
            assert!(self.expects_refusals, "{size} bytes at {align} were refused");
            return blocks.drain(blocks.len() * 3 / 4..).for_each(|block| self.retire(&block));
        };
        block.check();
        self.admit(&mut block, rng);
        blocks.push(block);
    }

    fn work(&self, seed: u64, steps: u64, mut blocks: Vec<Block>) {
        let mut rng = Rng::with_seed(seed);
        (0..steps).for_each(|_| self.step(&mut blocks, &mut rng));
        blocks.drain(..).for_each(|block| self.retire(&block));
    }

    /// Runs rounds of threads, whose blocks outlive them in the trading posts. Only the calls
    /// under test meet `limit`.
    fn run_threads(&self, limit: Option<usize>) {
        self.trading_posts.iter().for_each(|post| post.lock().unwrap().reserve(SLOTS));
        let first_seed = knob("STRESS_SEED") << 32;
        for round in 0..4 * knob("STRESS_SCALE") {
            let all_started = std::sync::Barrier::new(THREADS as usize);
            thread::scope(|scope| {
                for seed in (0..THREADS).map(|thread| first_seed + round * THREADS + thread) {
                    let (blocks, all_started) = (Vec::with_capacity(SLOTS), &all_started);
                    scope.spawn(move || {
                        if all_started.wait().is_leader() {
                            HEAP.set_limit(limit);
                        }
                        self.work(seed, 5000, blocks);
                    });
                }
            });
            HEAP.set_limit(None);
        }
    }

    /// Frees what is left, and asserts that the heap has lost nothing.
    fn finish(self) {
        for post in &self.trading_posts {
            post.lock().unwrap().drain(..).for_each(|block| self.retire(&block));
        }
        drop(self);
        HEAP.trim();
        let stats = HEAP.stats();
        assert!(stats.bytes_in_use < 64 * KIB && stats.bytes_held < 8 * MIB, "{}", HEAP.report());
    }
}

fn one_thread_against_a_shadow_map() {
    let stress = Stress::with_shadow();
    stress.work(knob("STRESS_SEED"), 60_000 * knob("STRESS_SCALE"), Vec::new());
    stress.finish();
}

fn threads_against_a_shadow_map() {
    let stress = Stress::with_shadow();
    stress.run_threads(None);
    stress.finish();
}

fn threads_trade_blocks() {
    let stress = Stress::default();
    stress.run_threads(None);
    stress.finish();
}

fn threads_trade_blocks_while_one_trims() {
    let (stress, is_over) = (Stress::default(), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                HEAP.trim();
                std::hint::black_box(HEAP.report());
                thread::sleep(Duration::from_micros(200));
            }
        });
        let workers = scope.spawn(|| stress.run_threads(None)).join();
        is_over.store(true, Relaxed);
        workers.unwrap();
    });
    stress.finish();
}

fn threads_trade_blocks_at_the_limit() {
    HEAP.set_retry(Duration::from_millis(1));
    let stress = Stress { expects_refusals: true, ..Stress::default() };
    stress.run_threads(Some(16 * MIB));
    let stats = HEAP.stats();
    assert!(stats.num_failures > 0, "the limit was never met:\n{stats}");
    stress.finish();
}
