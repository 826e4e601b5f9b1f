//! Stats, the limit and budgets on a system with no backend. It needs no thread, clock or file.

use millpond::budget::{Budget, WhenOver};

#[global_allocator]
static HEAP: millpond::HostHeap = millpond::HostHeap;

const MIB: usize = 1 << 20;

fn main() {
    let before = HEAP.stats();
    let mut bytes = std::hint::black_box(vec![7_u8; MIB + 1]);
    assert_eq!(HEAP.stats().bytes_in_use - before.bytes_in_use, MIB + 1);
    assert_eq!(HEAP.stats().num_allocs - before.num_allocs, 1);

    // With a listener the request waits out its deadline, which has to come even with no clock.
    let _guard = HEAP.on_pressure(|_| ());
    HEAP.set_limit(Some(4 * MIB));
    assert!(Vec::<u8>::new().try_reserve_exact(3 * MIB).is_err());
    assert!(bytes.try_reserve_exact(2 * MIB).is_ok() && bytes.iter().all(|&byte| byte == 7));
    drop(bytes);
    assert!(Vec::<u8>::new().try_reserve_exact(3 * MIB).is_ok());
    assert!(HEAP.stats().num_failures == 1 && HEAP.stats().max_bytes_held <= 4 * MIB);
    assert!(millpond::picture().contains("</html>"));

    let budget = Budget::root().try_admit("query", MIB).unwrap();
    let mut rows = Vec::<u8>::new();
    assert!(budget.enter_with(WhenOver::Refuse, || rows.try_reserve_exact(2 * MIB)).is_err());
    budget.enter(|| rows.reserve_exact(2 * MIB));
    assert!(budget.used() == 2 * MIB && budget.check().is_err());
    drop(rows);
    assert_eq!(budget.used(), 0);
}
