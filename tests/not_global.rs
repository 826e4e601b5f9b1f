//! Budgets in a program whose global allocator is not the heap.

#[allow(dead_code, reason = "it serves `host` too")]
#[path = "host/harness.rs"]
mod harness;

use harness::{Case, case};
use millpond::budget::Budget;
use std::alloc::{GlobalAlloc, Layout};
use std::hint::black_box;
use std::task::{Context, Waker};

static HEAP: millpond::HostHeap = millpond::HostHeap;

const MIB: usize = 1 << 20;

fn main() -> std::process::ExitCode {
    let warned = |case: Case| {
        case.judged(|outcome| {
            outcome.assert_success();
            outcome.assert_says(&["budgets do not count", "#[global_allocator]"]);
            assert_eq!(outcome.output.lines().count(), 1);
        })
    };
    let cases = [
        case(a_child_counts_only_direct_calls),
        case(admission_keeps_the_limit_of_the_settings).env("MILLPOND_LIMIT", "64MiB"),
        case(entering_the_root_warns),
        case(running_at_the_root_warns),
    ];
    harness::run(cases.map(warned).into_iter())
}

fn a_child_counts_only_direct_calls() {
    assert!(!HEAP.is_global());
    let [budget, _second] = [(); 2].map(|()| Budget::root().child("query", 4 * MIB));
    let _unseen = budget.enter(|| black_box(vec![1_u8; 8 * MIB]));
    assert_eq!(budget.used(), 0);
    // SAFETY: the size is not zero.
    budget.enter(|| unsafe { HEAP.alloc(Layout::new::<[u8; MIB]>()) });
    assert_eq!(budget.used(), MIB);
}

fn admission_keeps_the_limit_of_the_settings() {
    assert!(Budget::root().try_admit("huge", 64 * MIB).is_err());
}

fn entering_the_root_warns() {
    Budget::root().enter(|| ());
}

fn running_at_the_root_warns() {
    let run = std::pin::pin!(Budget::root().run(async {}));
    assert!(run.poll(&mut Context::from_waker(Waker::noop())).is_ready());
}
