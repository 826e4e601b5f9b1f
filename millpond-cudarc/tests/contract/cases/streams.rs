//! Stream order. The stand-in runs work only when the host waits for it, so early reuse shows.

use super::*;
use cudarc::driver::result;
use stand_in::ForeignStream;
use std::cell::RefCell;
use std::thread;

pub fn cases() -> Vec<Case> {
    let on_any_backing: [fn() -> Case; 8] = [
        || case(a_stream_reuses_at_once_and_others_do_not),
        || case(a_free_on_another_stream_follows_its_work),
        || case(a_drop_on_another_thread_follows_both_threads_work),
        || case(a_reissued_handle_inherits_nothing),
        || case(a_block_outlives_its_stream),
        || case(foreign_streams_can_be_destroyed_unseen),
        || case(a_drop_under_another_devices_context_follows_both),
        || case(a_threads_last_destructors_can_use_slices),
    ];
    let with_segments = on_any_backing.map(|case| case().env("MILLPOND_DEVICE_MAPPING", "off"));
    let others = [case(memory_of_streams_and_threads_that_are_gone_does_not_pile_up)];
    on_any_backing.map(|case| case()).into_iter().chain(with_segments).chain(others).collect()
}

/// A slice of fives that `home` has finished writing, and a copy of it that is only queued on `reader`.
fn being_read(home: &Stream, reader: &Stream) -> (Slice, Slice) {
    let (source, mut copy) = (filled(home, 5), filled(reader, 0));
    home.synchronize().unwrap();
    reader.memcpy_dtod(&source, &mut copy).unwrap();
    (source, copy)
}

fn a_stream_reuses_at_once_and_others_do_not() {
    let (gpu, context) = start(0);
    let other = context.new_stream().unwrap();
    for stream in
        [context.default_stream(), context.per_thread_stream(), context.new_stream().unwrap()]
    {
        let (source, copy) = being_read(&stream, &stream);
        let (freed, waits) = (address(&source), stand_in::waits(0));
        drop(source);
        assert_eq!((address(&filled(&stream, 9)), stand_in::waits(0)), (freed, waits));
        assert!(!scribble(&other).contains(&freed));
        assert_holds(&stream, &copy, 5);
    }
    assert_all_returns(gpu, &context);
}

fn a_free_on_another_stream_follows_its_work() {
    let (gpu, context) = start(0);
    let new = || context.new_stream().unwrap();
    let (legacy, own) = (context.default_stream(), context.per_thread_stream());
    for (home, other) in [
        (new(), new()),
        (legacy.clone(), new()),
        (new(), legacy),
        (own.clone(), new()),
        (new(), own),
    ] {
        let (source, copy) = being_read(&home, &other);
        let (freed, waits) = (address(&source), stand_in::waits(0));
        drop(moved_to(&other, source));
        assert_eq!((gpu.stats().bytes_in_use, stand_in::waits(0)), (LEN, waits));
        assert!(!scribble(&home).contains(&freed));
        assert_holds(&other, &copy, 5);
        drop(copy);
        assert_all_returns(gpu, &context);
    }
}

/// As with candle's default device, on which each thread has another stream by the same handle.
fn a_drop_on_another_thread_follows_both_threads_work() {
    let (gpu, context) = start(0);
    let stream = context.per_thread_stream();
    let source = filled(&stream, 5);
    stream.synchronize().unwrap();
    let here = source.clone();
    let there = thread::scope(|scope| {
        let read_and_drop = || {
            let there = source.clone();
            drop(source);
            scribble(&context.new_stream().unwrap());
            there
        };
        scope.spawn(read_and_drop).join().unwrap()
    });
    scribble(&stream);
    context.synchronize().unwrap();
    [&here, &there].into_iter().for_each(|copy| assert_holds(&stream, copy, 5));

    // A thread that has never had a context, where the driver would leak the block.
    let (source, copy) = being_read(&stream, &stream);
    thread::scope(|scope| {
        scope.spawn(|| {
            drop(source);
            assert_eq!(result::ctx::get_current().unwrap(), None);
            scribble(&stream);
        });
    });
    assert_holds(&stream, &copy, 5);
    drop((here, there, copy));
    assert_all_returns(gpu, &context);
}

fn a_reissued_handle_inherits_nothing() {
    let (gpu, context) = start(0);
    let (lasting, first) = (context.new_stream().unwrap(), context.new_stream().unwrap());
    let (source, copy) = being_read(&first, &first);
    let (handle, copy) = (first.cu_stream(), moved_to(&lasting, copy));
    drop((source, first));
    let second = context.new_stream().unwrap();
    assert_eq!(second.cu_stream(), handle);
    scribble(&second);
    context.synchronize().unwrap();
    assert_holds(&lasting, &copy, 5);
    drop((copy, second));
    assert_all_returns(gpu, &context);
}

fn a_block_outlives_its_stream() {
    let (gpu, context) = start(0);
    let (home, other) = (context.new_stream().unwrap(), context.new_stream().unwrap());
    let (source, copy) = being_read(&home, &other);
    let copy = moved_to(&home, copy);
    let (source, copy) = (moved_to(&other, source), moved_to(&context.default_stream(), copy));
    drop(home);
    drop(source);
    drop(other);
    scribble(&context.default_stream());
    context.synchronize().unwrap();
    assert_holds(&context.default_stream(), &copy, 5);
    drop(copy);
    assert_all_returns(gpu, &context);
}

fn foreign_streams_can_be_destroyed_unseen() {
    let (gpu, context) = start(0);
    // SAFETY: each wrapper is dropped before its stream.
    let wrap = |foreign: &ForeignStream| unsafe { context.wrap_borrowed_stream(foreign.0) };
    let lasting = context.new_stream().unwrap();
    for source_is_foreign in [true, false] {
        let foreign = ForeignStream::new();
        let (handle, stream) = (foreign.0, wrap(&foreign));
        let (source, copy) =
            being_read(if source_is_foreign { &stream } else { &lasting }, &stream);
        assert_eq!(gpu.stats().bytes_in_use, 2 * LEN);
        let (freed, copy, waits) = (address(&source), moved_to(&lasting, copy), stand_in::waits(0));
        drop((moved_to(&stream, source), stream, foreign));
        assert_eq!(stand_in::waits(0), waits);

        let next = ForeignStream::new();
        assert_eq!(next.0, handle);
        scribble(&lasting);
        assert_eq!(scribble(&wrap(&next)).contains(&freed), source_is_foreign);
        context.synchronize().unwrap();
        assert_holds(&lasting, &copy, 5);
        drop((copy, next));
        assert_all_returns(gpu, &context);
    }
}

fn a_drop_under_another_devices_context_follows_both() {
    let ((gpu, context), (other_gpu, other_context)) = (start(0), start(1));
    let (home, other) = (context.new_stream().unwrap(), other_context.default_stream());
    for meant in [context.default_stream(), context.per_thread_stream()] {
        let (source, copy) = being_read(&home, &meant);
        let (source, far) = (moved_to(&meant, source), filled(&other, 0));
        assert_eq!([gpu, other_gpu].map(|it| it.stats().bytes_in_use), [2 * LEN, LEN]);
        other.synchronize().unwrap();
        drop(source);
        assert_eq!(result::ctx::get_current().unwrap(), Some(other_context.cu_ctx()));
        scribble(&home);
        assert_holds(&meant, &copy, 5);

        let source = filled(&home, 6);
        home.synchronize().unwrap();
        let (to, from) = (address(&far), address(&source));
        let (there, here) = (other_context.cu_ctx(), context.cu_ctx());
        other_context.bind_to_thread().unwrap();
        // SAFETY: both have `LEN` bytes, and the source is freed on the stream of the copy.
        unsafe { result::memcpy_peer_async(there, to, here, from, LEN, other.cu_stream()) }
            .unwrap();
        drop(moved_to(&other, source));
        scribble(&home);
        assert_holds(&other, &far, 6);
    }
    assert_all_returns(gpu, &context);
    assert_all_returns(other_gpu, &other_context);
}

fn a_threads_last_destructors_can_use_slices() {
    struct Late(Slice);
    impl Drop for Late {
        fn drop(&mut self) {
            let copy = millpond_cudarc::with_holder("late", || self.0.clone());
            assert_holds(copy.stream(), &copy, 5);
        }
    }
    thread_local!(static LATE: RefCell<Option<Late>> = const { RefCell::new(None) });
    let (gpu, context) = start(0);
    let stream = context.per_thread_stream();
    // Its destructor is registered before the hook's, and so runs after them.
    let work = move || LATE.with(|late| *late.borrow_mut() = Some(Late(filled(&stream, 5))));
    thread::spawn(work).join().unwrap();
    assert_eq!(gpu.stats().num_allocs, 2);
    assert_all_returns(gpu, &context);
}

fn memory_of_streams_and_threads_that_are_gone_does_not_pile_up() {
    let (gpu, context) = start(0);
    let work = |stream: Stream| assert_holds(&stream, &filled(&stream, 5), 5);
    for _ in 0..100 {
        work(context.new_stream().unwrap());
        let own = context.per_thread_stream();
        thread::spawn(move || work(own)).join().unwrap();
    }
    assert!(gpu.stats().max_bytes_held <= 8 * MIB, "{}", gpu.report());
    assert_all_returns(gpu, &context);
}
