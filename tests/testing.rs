//! `millpond::testing`, under the standard harness and its parallel threads.

use millpond::testing::{Budget, assert_at_most, fail_after, measure};
use std::hint::black_box;
use std::panic::{UnwindSafe, catch_unwind};
use std::sync::Barrier;
use std::thread;

#[global_allocator]
static HEAP: millpond::HostHeap = millpond::HostHeap;

fn bytes(size: usize) -> Vec<u8> {
    black_box(Vec::with_capacity(size))
}

fn try_bytes(size: usize) -> bool {
    let mut bytes = Vec::<u8>::new();
    let served = bytes.try_reserve_exact(size).is_ok();
    black_box(bytes);
    served
}

fn panic_message(work: impl FnOnce() + UnwindSafe) -> String {
    *catch_unwind(work).unwrap_err().downcast().unwrap()
}

#[test]
fn every_kind_of_call_is_counted_at_its_requested_size() {
    let (kept, usage) = measure(|| {
        drop(bytes(1_000_001));
        drop(black_box(vec![0u8; 33]));
        let mut kept = bytes(17);
        // Within its size class, to another class, and to a large block.
        for size in [18, 500, 70_000] {
            black_box(&mut kept).reserve_exact(size);
        }
        kept
    });
    assert_eq!((usage.num_allocs, usage.num_frees, usage.num_failures), (6, 5, 0));
    assert_eq!(usage.bytes_allocated, 1_000_001 + 33 + 17 + 18 + 500 + 70_000);
    assert_eq!((usage.net_bytes, usage.peak_bytes), (70_000, 1_000_001));

    let ((), usage) = measure(|| drop(kept));
    assert_eq!((usage.num_frees, usage.net_bytes, usage.peak_bytes), (1, -70_000, 0));
}

#[test]
fn threads_count_only_themselves() {
    let barrier = &Barrier::new(4);
    thread::scope(|scope| {
        for count in [1, 500, 3000, 7000] {
            scope.spawn(move || {
                barrier.wait();
                let ((), usage) = measure(|| (0..count).for_each(|_| drop(bytes(24))));
                assert_eq!((usage.num_allocs, usage.peak_bytes), (count, 24));
            });
        }
    });
}

#[test]
fn an_inner_scope_has_its_own_peak_and_adds_to_the_outer() {
    let (inner, outer) = measure(|| {
        let _first = bytes(100);
        let ((), inner) = measure(|| drop(bytes(30)));
        drop(bytes(5));
        inner
    });
    assert_eq!((inner.num_allocs, inner.peak_bytes), (1, 30));
    assert_eq!((outer.num_allocs, outer.peak_bytes, outer.net_bytes), (3, 130, 0));
}

#[test]
fn a_budget_fails_with_the_counts() {
    let twice = || (0..2).for_each(|_| drop(bytes(40)));
    assert_at_most(Budget::default().allocs(2).bytes(80).peak_bytes(40), twice);
    assert_at_most(2, twice);
    for (budget, words) in [
        (1.into(), "at most 1 allocations, but counted 2"),
        (Budget::default().bytes(79), "at most 79 bytes allocated, but counted 80"),
        (Budget::default().peak_bytes(39), "at most 39 peak bytes, but counted 40"),
    ] {
        let message = panic_message(|| assert_at_most(budget, twice));
        assert!(message.contains(words) && message.contains("frees: 2"), "{message}");
    }
}

#[test]
fn exactly_the_chosen_request_is_refused() {
    for allowed in 0..5 {
        let (served, usage) = measure(|| fail_after(allowed, || [8, 1 << 20, 8, 8].map(try_bytes)));
        assert_eq!(served, [0, 1, 2, 3].map(|index| index != allowed));
        assert_eq!(usage.num_failures, u64::from(allowed < 4));
    }
    let nested = fail_after(2, || fail_after(0, || [8; 4].map(try_bytes)));
    assert_eq!(nested, [false, true, false, true]);
}

#[test]
fn a_refused_reallocation_keeps_the_block() {
    let mut text = String::from("kept");
    let (result, usage) = measure(|| fail_after(0, || text.try_reserve(100)));
    assert!(result.is_err());
    assert_eq!((text.as_str(), usage.num_frees, usage.net_bytes), ("kept", 0, 0));
}

#[test]
fn a_panic_is_not_refused_and_ends_the_plan() {
    let message = panic_message(|| fail_after(0, || panic!("failed at {}", black_box(7))));
    assert_eq!(message, "failed at 7");
    assert!(try_bytes(8));
    assert_eq!(measure(|| bytes(8)).1.num_allocs, 1);
}
