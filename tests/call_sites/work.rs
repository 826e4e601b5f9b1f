//! What is profiled. Each piece leaks a size by which the tests know it.

use millpond::budget::Budget;
use millpond::profile::{self, Snapshot};
use std::hint::black_box;
use std::mem::{MaybeUninit, forget};
use std::sync::LazyLock;

pub const MIB: usize = 1 << 20;
pub const ROUNDS: usize = 11;
pub const BUDGET: &str = "tenant \"a\"";

pub static SNAPSHOT: LazyLock<Snapshot> = LazyLock::new(|| {
    let json = format!("\"{}\"", "x".repeat(9 * MIB));
    profile::start();
    formatted();
    forget([Cache::new().0, Index::new().0, Cache::inlined().0, Index::inlined().0]);
    measured();
    let callers: [fn(); 4] = [padded_1, padded_2, padded_3, padded_4];
    // They take turns, and each has one round more than the one before.
    let turns = (0..4 * (ROUNDS + 4)).filter(|turn| turn / 4 <= ROUNDS + turn % 4);
    for turn in black_box(turns.collect::<Vec<_>>()) {
        black_box(callers[turn % 4])();
    }
    handler(json.as_bytes());
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).build().unwrap();
    runtime.block_on(runtime.spawn(async { (in_a_task(), black_box(0)).0 })).unwrap();
    profile::snapshot().unwrap()
});

/// Its size is an estimate, so it has to be far above the exact sizes of the others.
#[inline(never)]
fn formatted() {
    for number in 0..100_000_u64 {
        forget(black_box(format!("customer-{number:0300}")));
    }
}

struct Cache(Vec<u8>);
struct Index(Vec<u8>);

impl Cache {
    #[inline(never)]
    fn new() -> Self {
        Self(black_box(Vec::with_capacity(3 * MIB)))
    }

    #[inline(always)]
    fn inlined() -> Self {
        Self(black_box(Vec::with_capacity(5 * MIB)))
    }
}

impl Index {
    #[inline(never)]
    fn new() -> Self {
        Self(black_box(Vec::with_capacity(4 * MIB)))
    }

    #[inline(always)]
    fn inlined() -> Self {
        Self(black_box(Vec::with_capacity(6 * MIB)))
    }
}

#[inline(never)]
fn measured() {
    black_box(millpond::testing::measure(in_a_budget));
}

#[inline(never)]
fn in_a_budget() {
    Budget::root().child(BUDGET, 64 * MIB).enter(|| innermost(7));
}

#[inline(never)]
fn innermost(mebibytes: usize) {
    forget(black_box(Vec::<u8>::with_capacity(mebibytes * MIB)));
}

#[inline(never)]
fn in_a_task() {
    forget(black_box(Vec::<u8>::with_capacity(10 * MIB)));
}

/// Each reaches `realigned` at a depth of its own.
macro_rules! padded {
    ($($name:ident $words:literal)*) => {$(
        #[inline(never)]
        fn $name() {
            let room = MaybeUninit::<[usize; $words]>::uninit();
            black_box(&room);
            realigned();
            black_box(&room);
        }
    )*};
}
padded!(padded_1 2 padded_2 4 padded_3 6 padded_4 8);

#[inline(never)]
fn realigned() {
    #[repr(align(128))]
    struct Line(u8);
    black_box(black_box(&Line(black_box(0))).0);
    forget(black_box(Vec::<u8>::with_capacity(2 * MIB)));
}

#[inline(never)]
fn handler(json: &[u8]) {
    forget(black_box(serde_json::from_slice::<serde_json::Value>(json).unwrap()));
}
