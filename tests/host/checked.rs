//! The feature `checked`. Each case prints the address that the message has to name.

use crate::harness::{Case, Outcome, case};
use crate::{HEAP, MIB};
use std::alloc::{GlobalAlloc, Layout};

pub fn cases() -> Vec<Case> {
    let double: fn(&Outcome) = |outcome| assert_stopped(outcome, "double free");
    let wrong: fn(&Outcome) = |outcome| assert_stopped(outcome, "wrong layout");
    let foreign: fn(&Outcome) = |outcome| assert_stopped(outcome, "foreign pointer");
    vec![
        case(a_double_free).judged(double),
        case(a_double_free).env("MILLPOND_BYPASS", "1").judged(double),
        case(a_double_free_long_after).pooled().judged(double),
        case(a_double_free_after_the_memory_has_left).judged(double),
        case(a_resize_after_the_free).judged(double),
        case(a_size_that_is_one_off).judged(wrong),
        case(another_alignment).judged(wrong),
        case(a_large_block_freed_as_a_small_one).judged(wrong),
        case(a_pointer_to_the_stack).judged(foreign),
        case(a_pointer_into_a_block).judged(foreign),
        case(a_write_after_the_free)
            .pooled()
            .judged(|outcome| assert_stopped(outcome, "overwritten free list")),
    ]
}

fn assert_stopped(outcome: &Outcome, fault: &str) {
    outcome.assert_abort();
    let (address, message) = outcome.output.split_once('\n').unwrap();
    assert!(message.starts_with(&format!("millpond: {fault}: ")) && message.contains(address));
}

fn announced(pointer: *mut u8) -> *mut u8 {
    println!("{pointer:p}");
    pointer
}

fn allocate(size: usize) -> *mut u8 {
    // SAFETY: the size is not zero.
    unsafe { HEAP.alloc(Layout::from_size_align(size, 8).unwrap()) }
}

fn free(pointer: *mut u8, size: usize, align: usize) {
    // SAFETY: with this feature the heap stops the program before it acts on a bad free.
    unsafe { HEAP.dealloc(pointer, Layout::from_size_align(size, align).unwrap()) };
}

fn a_double_free() {
    let block = announced(allocate(40));
    (0..2).for_each(|_| free(block, 40, 8));
}

fn a_double_free_long_after() {
    let blocks: Vec<_> = (0..20_000).map(|_| allocate(40)).collect();
    announced(blocks[5]);
    blocks.iter().chain([&blocks[5]]).for_each(|&block| free(block, 40, 8));
}

fn a_double_free_after_the_memory_has_left() {
    let block = announced(allocate(64 * MIB));
    free(block, 64 * MIB, 8);
    HEAP.trim();
    free(block, 64 * MIB, 8);
}

fn a_resize_after_the_free() {
    let block = announced(allocate(40));
    free(block, 40, 8);
    // SAFETY: as in `free`.
    unsafe { HEAP.realloc(block, Layout::from_size_align(40, 8).unwrap(), 39) };
}

fn a_size_that_is_one_off() {
    free(announced(allocate(100)), 101, 8);
}

fn another_alignment() {
    free(announced(allocate(64)), 64, 1);
}

fn a_large_block_freed_as_a_small_one() {
    free(announced(allocate(MIB)), 64, 8);
}

fn a_pointer_to_the_stack() {
    free(announced([0_u64; 8].as_mut_ptr().cast()), 64, 8);
}

fn a_pointer_into_a_block() {
    free(announced(allocate(256).wrapping_add(64)), 64, 8);
}

fn a_write_after_the_free() {
    let (block, _keeps_the_slab) = (announced(allocate(40)), allocate(40));
    free(block, 40, 8);
    // SAFETY: it is the misuse under test. The slab is still mapped.
    unsafe { block.cast::<u64>().write_volatile(0x4141_4141) };
    (0..1000).for_each(|_| _ = allocate(40));
}
