//! Programs that make few calls, and whose time depends on where their blocks landed.

use std::hint::black_box;
use std::sync::{Barrier, Mutex};

use crate::{Rng, on_threads};

struct Node {
    next: Option<Box<Node>>,
    payload: [u64; 5],
}

/// Frees nine nodes in ten in random order, builds a list in the space, and walks it many times.
pub fn aged_walk() -> u64 {
    const NODES: u64 = 600_000;
    let node = |next, value| Box::new(Node { next, payload: [value; 5] });
    let mut old: Vec<_> = (0..NODES).map(|value| node(None, value)).collect();
    Rng::new(24).shuffle(&mut old);
    old.truncate(NODES as usize / 10);

    let mut list = (0..NODES).fold(None, |next, value| Some(node(next, value)));
    let mut sum = 0;
    for _ in 0..5 {
        let nodes = std::iter::successors(black_box(&list).as_deref(), |at| at.next.as_deref());
        sum += nodes.map(|at| at.payload[0]).sum::<u64>();
    }
    // Dropping it from the head would recurse once for each node.
    while let Some(head) = list {
        list = head.next;
    }
    sum + black_box(old).len() as u64
}

const WRITERS: usize = 2;
const COUNTERS: usize = 32;

/// Adds to each counter over and over, and returns their total.
fn hammer(counters: &mut [Box<u64>]) -> u64 {
    for _ in 0..40_000 {
        counters.iter_mut().for_each(|counter| **black_box(counter) += 1);
    }
    counters.iter().map(|counter| **counter).sum()
}

/// Threads take turns to allocate counters. It is slow if theirs end up on one cache line.
pub fn sharing_active() -> u64 {
    let turn = Barrier::new(WRITERS);
    on_threads(WRITERS, |_| {
        let in_turn = |_| {
            turn.wait();
            black_box(Box::new(0))
        };
        let mut counters: Vec<_> = (0..COUNTERS).map(in_turn).collect();
        (0..100).map(|_| renew_and_hammer(&mut counters)).sum()
    })
}

/// Neighbouring counters are dealt out to threads, which free them and allocate their own. It is
/// slow if a thread is given back the blocks that it freed.
pub fn sharing_passive() -> u64 {
    let hands: [_; WRITERS] = std::array::from_fn(|_| Mutex::new(Vec::with_capacity(COUNTERS)));
    for hand in hands.iter().cycle().take(WRITERS * COUNTERS) {
        hand.lock().unwrap().push(black_box(Box::new(0)));
    }
    on_threads(WRITERS, |index| {
        let mut counters = hands[index].lock().unwrap();
        (0..100).map(|_| renew_and_hammer(&mut counters)).sum()
    })
}

#[expect(clippy::vec_box, reason = "where each box lands is what is measured")]
fn renew_and_hammer(counters: &mut Vec<Box<u64>>) -> u64 {
    counters.clear();
    counters.extend((0..COUNTERS).map(|_| Box::new(0)));
    hammer(counters)
}
