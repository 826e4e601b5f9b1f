//! A shared library with its own copy of the heap, as a Python extension has.

#[global_allocator]
static HEAP: millpond::HostHeap = millpond::HostHeap;

/// Fills and frees some megabytes, and returns how many allocations this copy has served.
#[unsafe(no_mangle)]
extern "C" fn work() -> u64 {
    let rows: Vec<_> = (1..3000).map(|len| "x".repeat(len)).collect();
    assert!(std::hint::black_box(rows).iter().all(|row| row.ends_with('x')));
    HEAP.stats().num_allocs
}
