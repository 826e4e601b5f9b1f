//! What is counted and named, odd requests, and the driver's other calls for memory.

use super::*;
use cudarc::driver::{result, sys};
use millpond_cudarc::with_holder;
use stand_in::{CAPACITY, OLD_CARD};
use std::{ptr, thread};

pub fn cases() -> Vec<Case> {
    vec![
        case(slices_are_counted_and_traced),
        case(holders_show_in_the_report_and_the_picture),
        case(a_warm_pair_only_asks_about_captures_and_the_context),
        case(size_zero_is_the_drivers),
        case(a_free_of_no_block_is_an_error_and_harms_nothing),
        case(a_free_that_fails_leaves_the_block_live),
        case(a_plain_free_takes_an_asynchronous_block),
        case(a_card_with_no_pools_is_served_too),
        case(a_plain_allocation_is_the_drivers_and_gets_idle_memory),
        case(another_context_is_the_drivers),
        case(idle_memory_counts_as_free_and_the_limit_as_the_card),
        case(the_heaps_own_buffers_work_beside_slices),
    ]
}

/// With none of the other calls that a slice makes.
pub fn raw_pair(stream: &Stream, size: usize) {
    let stream = stream.cu_stream();
    // SAFETY: the stream is valid, and the block is freed once and never used.
    unsafe { result::free_async(result::malloc_async(stream, size).unwrap(), stream) }.unwrap();
}

fn raw_free(address: u64, stream: &Stream) -> u32 {
    // SAFETY: the stream is valid, and the caller does not use a block that this frees.
    code(unsafe { result::free_async(address, stream.cu_stream()) })
}

/// With cudarc's defaults, events and all.
fn slices_are_counted_and_traced() {
    let (gpu, _) = start(0);
    gpu.tracker().start();
    let context = CudaContext::new(0).unwrap();
    let streams =
        [context.default_stream(), context.per_thread_stream(), context.new_stream().unwrap()];
    for stream in &streams {
        let slices = [filled(stream, 7), stream.alloc_zeros(LEN).unwrap()];
        let copy = slices[0].clone();
        assert_eq!((gpu.stats().bytes_in_use, address(&copy) % 512), (3 * LEN, 0));
        assert_holds(&streams[2], &copy, 7);
        assert_holds(stream, &slices[1], 0);
    }
    let mut trace = Vec::new();
    gpu.tracker().write_trace(&mut trace).unwrap();
    let trace = String::from_utf8(trace).unwrap();
    let count = |start| trace.lines().filter(|line| line.starts_with(start)).count();
    assert_eq!((gpu.stats().num_allocs, count("a "), count("f ")), (9, 9, 9));
    assert_eq!(gpu.driver_pool().unwrap().stats().unwrap().max_bytes_in_use, 0);
    assert_all_returns(gpu, &context);
}

fn holders_show_in_the_report_and_the_picture() {
    let (gpu, context) = start(0);
    let stream = context.default_stream();
    let one = || filled(&stream, 1);
    let _slices = with_holder("weights", || {
        let inner = with_holder(String::from("kv <cache>"), || [one(), one(), one()]);
        std::panic::catch_unwind(|| with_holder("lost", || panic!("on purpose"))).unwrap_err();
        let elsewhere = thread::scope(|scope| scope.spawn(one).join().unwrap());
        (inner, elsewhere, one(), one())
    });
    let report = gpu.report().to_string();
    for row in ["3 buffers  kv <cache>", "2 buffers  weights", "1 buffer   cudarc"] {
        assert!(report.contains(row), "{report}");
    }
    let picture = millpond::picture();
    assert!(picture.contains("weights") && picture.contains("kv &#60;cache&#62;"));
}

fn a_warm_pair_only_asks_about_captures_and_the_context() {
    let (_, context) = start(0);
    let created = [context.new_stream(), context.new_stream_with_priority(0)].map(Result::unwrap);
    let default = [context.default_stream(), context.per_thread_stream()];
    for (streams, calls) in [(created, 2), (default, 4)] {
        for (stream, size) in streams.iter().flat_map(|it| [(it, 700), (it, 9 * MIB)]) {
            raw_pair(stream, size);
            assert_eq!(stand_in::calls_in(|| raw_pair(stream, size)), calls);
        }
    }
}

fn size_zero_is_the_drivers() {
    let (gpu, context) = start(0);
    let stream = context.default_stream();
    let slices = [stream.null::<u8>().unwrap(), stream.alloc_zeros(0).unwrap()];
    assert_eq!((slices.each_ref().map(address), gpu.stats().num_allocs), ([0, 0], 0));
    drop(slices);
    // SAFETY: the driver checks the pointer.
    let without_result = unsafe { sys::cuMemAllocAsync(ptr::null_mut(), LEN, ptr::null_mut()) };
    assert_eq!(without_result as u32, INVALID_VALUE);
    assert_all_returns(gpu, &context);
}

fn a_free_of_no_block_is_an_error_and_harms_nothing() {
    let (gpu, context) = start(0);
    let (stream, other) = (context.default_stream(), context.new_stream().unwrap());
    let (slice, typed) = (filled(&stream, 5), gpu.default_stream().upload(&[6_u8; LEN]).unwrap());
    let freed = address(&filled(&stream, 0));
    for wrong in [address(&slice) + 512, address(&slice) + 1, freed, typed.address()] {
        assert_eq!([&stream, &other].map(|it| raw_free(wrong, it)), [INVALID_VALUE; 2]);
        // SAFETY: it is no block, so nothing is freed.
        assert_eq!(code(unsafe { result::free_sync(wrong) }), INVALID_VALUE);
    }
    assert_eq!(gpu.stats().bytes_in_use, 2 * LEN);
    scribble(&stream);
    assert_holds(&stream, &slice, 5);
    assert_eq!(gpu.default_stream().download(&typed).unwrap(), [6; LEN]);
    drop((slice, typed));
    assert_all_returns(gpu, &context);
}

fn a_free_that_fails_leaves_the_block_live() {
    let (gpu, context) = start(0);
    let block = filled(&context.new_stream().unwrap(), 5).leak();
    let foreign = stand_in::ForeignStream::new();
    stand_in::fail(c"cuStreamWaitEvent", 999);
    // SAFETY: the stream is valid, and the block is ours.
    assert_eq!(code(unsafe { result::free_async(block, foreign.0) }), 999);
    assert_eq!((gpu.stats().bytes_in_use, raw_free(block, &context.default_stream())), (LEN, 0));
    assert_all_returns(gpu, &context);
}

fn a_plain_free_takes_an_asynchronous_block() {
    let (gpu, context) = start(0);
    let stream = context.new_stream().unwrap();
    let block = filled(&stream, 5).leak();
    stream.synchronize().unwrap();
    // SAFETY: the block is ours, and its work has run.
    unsafe { result::free_sync(block) }.unwrap();
    assert_all_returns(gpu, &context);
}

fn a_card_with_no_pools_is_served_too() {
    let (gpu, context) = start(OLD_CARD);
    let (first, second) = (context.new_stream().unwrap(), context.new_stream().unwrap());
    let (from, mut to) = (filled(&first, 5), filled(&first, 0));
    assert_eq!(gpu.stats().bytes_in_use, 2 * LEN);
    first.synchronize().unwrap();
    second.memcpy_dtod(&from, &mut to).unwrap();
    let freed = address(&from);
    drop(from);
    assert!(scribble(&first).contains(&freed));
    assert_holds(&second, &to, 5);
    gpu.set_limit(Some(8 * MIB));
    assert_eq!(code(first.alloc_zeros::<u8>(9 * MIB)), OUT_OF_MEMORY);
    drop(to);
    assert_all_returns(gpu, &context);
}

fn a_plain_allocation_is_the_drivers_and_gets_idle_memory() {
    let (gpu, context) = start(0);
    raw_pair(&context.default_stream(), 700 * MIB);
    assert_eq!(gpu.stats().bytes_held, 700 * MIB);
    // SAFETY: the block is never used, and is freed once.
    unsafe {
        let block = result::malloc_sync(700 * MIB).unwrap();
        assert_eq!((gpu.stats().num_allocs, gpu.stats().bytes_held), (1, 0));
        assert_eq!(code(result::malloc_sync(700 * MIB)), OUT_OF_MEMORY);
        result::free_sync(block).unwrap();
    }
}

fn another_context_is_the_drivers() {
    let (gpu, primary) = start(0);
    let home = primary.new_stream().unwrap();
    let (from, to) = (filled(&home, 5), filled(&home, 0));
    home.synchronize().unwrap();
    // SAFETY: the wrapper is the only owner of the new context.
    let second = unsafe { CudaContext::from_raw_context(0, 0, stand_in::new_context()) }.unwrap();
    for stream in [second.default_stream(), second.new_stream().unwrap()] {
        assert_holds(&stream, &filled(&stream, 3), 3);
    }
    assert_eq!(gpu.stats().num_allocs, 2);
    let stream = second.new_stream().unwrap();
    // SAFETY: both have `LEN` bytes, and the free of `from` is ordered after the copy.
    unsafe { result::memcpy_dtod_async(address(&to), address(&from), LEN, stream.cu_stream()) }
        .unwrap();
    assert_eq!(raw_free(from.leak(), &stream), 0);
    scribble(&home);
    assert_holds(&stream, &to, 5);
    drop(to);
    assert_all_returns(gpu, &primary);
}

fn idle_memory_counts_as_free_and_the_limit_as_the_card() {
    let (gpu, context) = start(0);
    let stream = context.default_stream();
    // SAFETY: none of them is read.
    let (_live, _outside) =
        unsafe { (stream.alloc::<u8>(100 * MIB).unwrap(), result::malloc_sync(24 * MIB).unwrap()) };
    raw_pair(&stream, 300 * MIB);
    assert!(gpu.stats().bytes_held >= 400 * MIB);
    assert_eq!(context.mem_get_info().unwrap(), (900 * MIB, CAPACITY));
    gpu.set_limit(Some(512 * MIB));
    assert_eq!(context.mem_get_info().unwrap(), (412 * MIB, 512 * MIB));
    raw_pair(&stream, 412 * MIB);
    gpu.set_limit(Some(50 * MIB));
    assert_eq!(context.mem_get_info().unwrap(), (0, 50 * MIB));
}

fn the_heaps_own_buffers_work_beside_slices() {
    let (gpu, context) = start(0);
    let typed = gpu.new_stream().unwrap();
    let stream = Arc::clone(typed.cuda().unwrap());
    let (mut buffer, slice) = (typed.zeros::<u8>(LEN).unwrap(), filled(&stream, 4));
    stream.memcpy_dtod(&slice, &mut buffer).unwrap();
    assert_eq!(
        (typed.download(&buffer).unwrap(), gpu.stats().bytes_in_use),
        (vec![4; LEN], 2 * LEN)
    );
    drop((slice, buffer, stream, typed));
    assert_all_returns(gpu, &context);
}
