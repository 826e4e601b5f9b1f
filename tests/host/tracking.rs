//! The host's tracker.

use crate::block::Block;
use crate::counters::granted;
use crate::harness::{Case, case};
use crate::{HEAP, KIB, MIB};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Barrier, Mutex};
use std::thread;

pub fn cases() -> Vec<Case> {
    vec![
        case(it_starts_with_blocks_live_and_is_exact),
        case(it_starts_with_blocks_live_and_is_exact).env("MILLPOND_BYPASS", "1"),
        case(it_sees_threads_that_were_running_before),
        case(it_is_switched_while_threads_trade_blocks),
        case(a_full_log_says_what_it_dropped),
        case(the_setting_tracks_from_the_first_block).env("MILLPOND_TRACKING", "on"),
    ]
}

fn trace() -> String {
    let mut text = Vec::new();
    HEAP.tracker().write_trace(&mut text).unwrap();
    String::from_utf8(text).unwrap()
}

fn it_starts_with_blocks_live_and_is_exact() {
    let (tracker, [old, mut resized]) = (HEAP.tracker(), [50, 60].map(Block::filled));
    HEAP.set_limit(Some(100 * MIB));
    tracker.start();
    let (small, mut large) = (Block::filled(17), Block::filled(MIB + 1));
    drop(old);
    assert!(resized.try_resize(61) && !large.try_resize(isize::MAX as usize - 7));
    assert!(large.try_resize(30 * KIB));
    drop(resized);
    tracker.stop();
    drop(Block::filled(9));

    let block = tracker.block(small.span().start).unwrap();
    assert_eq!(
        (block.id, block.requested, block.granted),
        (1, 17, HEAP.granted_size(small.layout()))
    );
    let totals = tracker.totals();
    assert_eq!((totals.num_allocs, totals.num_frees, totals.live_requested), (4, 2, 17 + 30 * KIB));
    assert_eq!(totals.total_requested, (17 + MIB + 1 + 61 + 30 * KIB) as u64);
    assert_eq!(totals.peak_granted, granted(17) + granted(MIB + 1) + granted(61));
    let live: Vec<_> = tracker.blocks().unwrap().iter().map(|it| (it.id, it.address)).collect();
    assert_eq!(live, [(1, small.span().start), (4, large.span().start)]);
    assert!(
        trace().ends_with("\na 1 17\na 2 1048577\na 3 61\nf 2\na 4 30720\nf 3\n"),
        "{}",
        trace()
    );
}

fn it_sees_threads_that_were_running_before() {
    let step = Barrier::new(2);
    thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..3 {
                (0..1000).for_each(|_| drop(Block::filled(32)));
                step.wait();
                step.wait();
            }
        });
        for switch in [|| HEAP.tracker().start(), || HEAP.tracker().stop(), || ()] {
            step.wait();
            switch();
            step.wait();
        }
    });
    let totals = HEAP.tracker().totals();
    assert_eq!((totals.num_allocs, totals.num_frees, totals.peak_requested), (1000, 1000, 32));
}

/// A free that went unseen would leave its block in the books.
fn it_is_switched_while_threads_trade_blocks() {
    let (post, is_over) = (Mutex::new(None), AtomicBool::new(false));
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                while !is_over.load(Relaxed) {
                    let block = Block::filled(1234);
                    let _traded = post.lock().unwrap().replace(block);
                }
            });
        }
        for _ in 0..200 {
            HEAP.tracker().start();
            thread::yield_now();
            HEAP.tracker().stop();
            let totals = HEAP.tracker().totals();
            if totals.num_allocs - totals.num_frees > 8 {
                is_over.store(true, Relaxed);
                panic!("{totals:?}");
            }
        }
        is_over.store(true, Relaxed);
    });
}

fn a_full_log_says_what_it_dropped() {
    HEAP.tracker().start();
    (0..(1 << 19) + 5).for_each(|_| drop(Block::try_new(8, 8)));
    HEAP.tracker().stop();
    let totals = HEAP.tracker().totals();
    assert_eq!((totals.num_frees, totals.dropped_events), ((1 << 19) + 5, 10));
    assert!(trace().contains("# the log was full, and dropped the last 10\n"));
}

fn the_setting_tracks_from_the_first_block() {
    let (totals, stats) = (HEAP.tracker().totals(), HEAP.stats());
    assert_eq!((totals.num_allocs, totals.live_granted), (stats.num_allocs, stats.bytes_in_use));
}
