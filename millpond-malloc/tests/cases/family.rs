//! What the C standard, POSIX and glibc's manual ask of each function.
#![allow(clippy::undocumented_unsafe_blocks, reason = "each call keeps C's rules, in plain sight")]

use super::c::*;
use super::harness::{Case, case};
use std::ptr::null_mut;
use std::sync::mpsc;
use std::{slice, thread};

const SIZES: [usize; 13] =
    [1, 8, 16, 17, 24, 56, 1000, 16384, 16385, 40_000, 300_000, MIB + 1, 33 * MIB];

pub fn cases() -> Vec<Case> {
    let each = || {
        [
            case(blocks_are_aligned_and_wholly_usable),
            case(a_size_of_zero_gets_a_block_and_null_is_no_block),
            case(calloc_clears_reused_memory),
            case(impossible_sizes_fail_with_enomem),
            case(every_alignment_is_kept),
            case(bad_alignments_fail_with_einval),
            case(a_refusal_leaves_the_block_and_the_process).env("MILLPOND_LIMIT", "32MiB"),
            case(blocks_keep_their_bytes_between_threads),
            case(a_forked_child_allocates),
        ]
    };
    let mut cases = Vec::from(each());
    cases.extend(each().map(|case| case.env("MILLPOND_BYPASS", "1")));
    cases.push(case(blocks_keep_their_bytes_between_threads).env("MILLPOND_TRACKING", "1"));
    if cfg!(feature = "profile") {
        for bypass in ["0", "1"] {
            let profiled = case(blocks_keep_their_bytes_between_threads);
            cases.push(profiled.env("MILLPOND_PROFILE", "heap").env("MILLPOND_BYPASS", bypass));
        }
    }
    cases.push(case(trimming_says_whether_memory_went_back).env("MILLPOND_PURGE_DELAY", "1000s"));
    cases
}

#[track_caller]
fn assert_holds(block: *mut u8, len: usize, byte: u8) {
    let bytes = unsafe { slice::from_raw_parts(block, len) };
    assert!(len == 0 || (bytes[0] == byte && bytes[1..] == bytes[..len - 1]), "{len} of {byte}");
}

#[track_caller]
fn assert_fails(error: i32, call: impl FnOnce() -> *mut u8) {
    set_errno(0);
    assert_eq!((call(), errno()), (null_mut(), error));
}

fn blocks_are_aligned_and_wholly_usable() {
    for size in SIZES {
        let blocks = [1, 2, 3].map(|byte| unsafe {
            let block = malloc(size);
            assert!(block.addr().is_multiple_of(16) && malloc_usable_size(block) >= size);
            block.write_bytes(byte, malloc_usable_size(block));
            (block, byte)
        });
        for (block, byte) in blocks {
            let usable = unsafe { malloc_usable_size(block) };
            let grown = unsafe { realloc(block, usable + 8) };
            assert!(grown.addr().is_multiple_of(16));
            assert_holds(grown, usable, byte);
            set_errno(libc::EDOM);
            unsafe { free(grown) };
            assert_eq!(errno(), libc::EDOM);
        }
    }
}

fn a_size_of_zero_gets_a_block_and_null_is_no_block() {
    unsafe {
        let blocks = [malloc(0), calloc(0, 7), realloc(null_mut(), 0), aligned_alloc(64, 0)];
        for (index, block) in blocks.iter().enumerate() {
            assert!(!block.is_null() && !blocks[..index].contains(block));
        }
        blocks.into_iter().for_each(|block| free(block));
        free(null_mut());
        assert_eq!(malloc_usable_size(null_mut()), 0);
        let emptied = realloc(malloc(100), 0);
        assert_eq!(emptied.is_null(), cfg!(target_env = "gnu"));
        free(emptied);
    }
}

fn calloc_clears_reused_memory() {
    for size in SIZES.into_iter().flat_map(|size| [size; 3]) {
        let block = unsafe { calloc(size, 1) };
        assert_holds(block, size, 0);
        unsafe { block.write_bytes(0xAA, size) };
        unsafe { free(block) };
    }
}

fn impossible_sizes_fail_with_enomem() {
    unsafe {
        let block = malloc(100);
        block.write_bytes(7, 100);
        for size in [usize::MAX, usize::MAX - 15, 1 << 63, (1 << 63) - 16, 1 << 62] {
            assert_fails(libc::ENOMEM, || malloc(size));
            assert_fails(libc::ENOMEM, || calloc(1, size));
            assert_fails(libc::ENOMEM, || realloc(block, size));
            assert_fails(libc::ENOMEM, || aligned_alloc(4096, size));
            assert_fails(libc::ENOMEM, || pvalloc(size));
            let mut result = block;
            assert_eq!((posix_memalign(&mut result, 64, size), result), (libc::ENOMEM, block));
        }
        for (count, size) in [(1 << 32, 1 << 32), ((1 << 61) + 1, 8)] {
            assert_fails(libc::ENOMEM, || calloc(count, size));
            assert_fails(libc::ENOMEM, || reallocarray(block, count, size));
        }
        for align in [1 << 62, 1 << 63] {
            assert_fails(libc::ENOMEM, || aligned_alloc(align, 1));
        }
        let grown = reallocarray(block, 50, 4);
        assert!(malloc_usable_size(grown) >= 200);
        assert_holds(grown, 100, 7);
    }
}

fn every_alignment_is_kept() {
    for align in (3..=23).map(|bits| 1 << bits) {
        for size in [1, 100, align, align + 1, 70_000] {
            let mut third = null_mut();
            assert_eq!(unsafe { posix_memalign(&mut third, align, size) }, 0);
            for block in unsafe { [aligned_alloc(align, size), memalign(align, size), third] } {
                assert!(!block.is_null() && block.addr().is_multiple_of(align.max(16)));
                assert!(unsafe { malloc_usable_size(block) } >= size);
                unsafe { block.write_bytes(5, size.min(100)) };
                let resized = unsafe { realloc(block, if block == third { 200 } else { 90_000 }) };
                assert_holds(resized, size.min(100), 5);
                unsafe { free(resized) };
            }
        }
    }
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let (plain, whole) = unsafe { (valloc(1), pvalloc(page + 1)) };
    assert!(plain.addr().is_multiple_of(page) && whole.addr().is_multiple_of(page));
    assert!(unsafe { malloc_usable_size(whole) } >= 2 * page);
}

fn bad_alignments_fail_with_einval() {
    unsafe {
        for align in [0, 3, 24, usize::MAX] {
            assert_fails(libc::EINVAL, || aligned_alloc(align, 48));
        }
        for align in [0, 1, 4, 24, usize::MAX] {
            let mut result = null_mut();
            set_errno(0);
            assert_eq!(posix_memalign(&mut result, align, 48), libc::EINVAL);
            assert_eq!((result, errno()), (null_mut(), 0));
        }
        assert_fails(libc::EINVAL, || memalign(usize::MAX, 1));
        match cfg!(target_env = "gnu") {
            true => assert_eq!(memalign(3000, 1).addr().checked_sub(1).unwrap() % 4096, 4095),
            false => assert_fails(libc::EINVAL, || memalign(3000, 1)),
        }
    }
}

fn a_refusal_leaves_the_block_and_the_process() {
    unsafe {
        let kept = malloc(MIB);
        kept.write_bytes(9, MIB);
        let mut blocks = Vec::with_capacity(100_000);
        set_errno(0);
        blocks.extend((0..100_000).map(|_| malloc(1000)).take_while(|block| !block.is_null()));
        let (error, count) = (errno(), blocks.len());
        let refused = (realloc(kept, 8 * MIB), errno());
        blocks.into_iter().for_each(|block| free(block));
        assert!(error == libc::ENOMEM && (20_000..33_000).contains(&count), "{error}, {count}");
        assert_eq!(refused, (null_mut(), libc::ENOMEM));
        assert_holds(realloc(kept, 8 * MIB), MIB, 9);
    }
}

fn blocks_keep_their_bytes_between_threads() {
    let (sender, receiver) = mpsc::sync_channel::<(usize, usize, u8)>(64);
    for seed in 0..3 {
        let sender = sender.clone();
        thread::spawn(move || {
            let mut rng = fastrand::Rng::with_seed(seed);
            for _ in 0..3000 {
                let (most, byte) = (2 << rng.u32(..18), rng.u8(..));
                let size = rng.usize(1..most);
                let block = unsafe { malloc(size) };
                unsafe { block.write_bytes(byte, size) };
                sender.send((block.expose_provenance(), size, byte)).unwrap();
            }
        });
    }
    drop(sender);
    let mut rng = fastrand::Rng::with_seed(3);
    for (addr, size, byte) in receiver {
        let new_size = rng.usize(1..=3 * size);
        let block = unsafe { realloc(std::ptr::with_exposed_provenance_mut(addr), new_size) };
        assert_holds(block, size.min(new_size), byte);
        unsafe { free(block) };
    }
}

fn a_forked_child_allocates() {
    let churn = || SIZES[..11].iter().for_each(|&size| unsafe { free(malloc(size)) });
    thread::spawn(move || {
        loop {
            churn();
            thread::yield_now();
        }
    });
    for _ in 0..20 {
        let (child, mut status) = (unsafe { libc::fork() }, -1);
        if child == 0 {
            churn();
            unsafe { libc::_exit(0) };
        }
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    }
}

fn trimming_says_whether_memory_went_back() {
    unsafe {
        let block = malloc(3 * MIB);
        block.write_bytes(1, 3 * MIB);
        free(block);
        assert_eq!([malloc_trim(0), malloc_trim(0)], [1, 0]);
    }
}
