//! Leaks a block and reads a freed one, for a debugger to find.

use std::hint::black_box;

#[global_allocator]
static HEAP: millpond::HostHeap = millpond::HostHeap;

#[inline(never)]
fn leak_a_block() {
    black_box(vec![1_u8; 123_456]).leak();
}

fn main() {
    leak_a_block();
    let dangling = black_box(Box::into_raw(Box::new(5_u64)));
    // SAFETY: none. This is the misuse that the debugger has to report.
    unsafe {
        drop(Box::from_raw(black_box(dangling)));
        black_box(dangling.read_volatile());
    }
}
