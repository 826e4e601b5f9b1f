//! Where threads, programs and libraries begin and end.

use crate::block::Block;
use crate::harness::{Case, case};
use crate::{HEAP, KIB, MIB};
use std::cell::RefCell;
use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::sync::Barrier;
use std::thread;

pub fn cases() -> Vec<Case> {
    vec![
        case(ended_threads_memory_is_reused),
        case(thread_local_destructors_allocate),
        case(atexit_handlers_allocate).judged(|outcome| {
            outcome.assert_success();
            outcome.assert_says(&["the handler ran"]);
        }),
        case(a_library_is_closed_before_its_thread_ends)
            .pooled()
            .native()
            .only_if(!cfg!(any(target_feature = "crt-static", target_env = "musl"))),
        #[cfg(target_os = "linux")]
        case(unix::constructors_allocate),
        #[cfg(target_os = "linux")]
        case(unix::the_last_key_destructor_is_a_threads_first_use).native(),
    ]
}

pub fn some_blocks() -> [Block; 4] {
    [24, 500, 9 * KIB, 80 * KIB].map(Block::filled)
}

fn ended_threads_memory_is_reused() {
    let work = || drop((some_blocks(), Block::many(64, 64 * KIB)));
    (0..300).for_each(|_| thread::spawn(work).join().unwrap());
    assert!(HEAP.stats().max_bytes_held < 6 * MIB, "{}", HEAP.report());
}

fn thread_local_destructors_allocate() {
    struct Late(RefCell<Vec<Block>>);
    impl Drop for Late {
        fn drop(&mut self) {
            self.0.get_mut().extend(some_blocks());
            self.0.get_mut().iter().for_each(Block::check);
        }
    }
    thread_local!(static LATE: Late = const { Late(RefCell::new(Vec::new())) });
    let round = || {
        thread::spawn(|| LATE.with(|late| late.0.borrow_mut().extend(some_blocks())))
            .join()
            .unwrap();
        HEAP.stats().bytes_in_use
    };
    let first = round();
    assert!((0..100).all(|_| round() == first));
}

fn atexit_handlers_allocate() {
    extern "C" fn handler() {
        Block::many(100, MIB).iter().chain(&some_blocks()).for_each(Block::check);
        eprintln!("the handler ran");
    }
    // SAFETY: the handler is valid for the life of the process.
    assert_eq!(unsafe { libc::atexit(handler) }, 0);
}

fn a_library_is_closed_before_its_thread_ends() {
    let program = std::env::current_exe().unwrap();
    let path = program.with_file_name(format!("../examples/{DLL_PREFIX}plugin{DLL_SUFFIX}"));
    assert!(path.exists(), "build it first: cargo build --example plugin");
    for round in 1..=3 {
        // SAFETY: the library is ours, and `work` has this signature.
        let (library, work) = unsafe {
            let library = libloading::Library::new(&path).unwrap();
            let work = *library.get::<extern "C" fn() -> u64>("work").unwrap();
            (library, work)
        };
        let step = Barrier::new(2);
        thread::scope(|scope| {
            let user = scope.spawn(|| (work(), step.wait(), step.wait()).0);
            step.wait();
            library.close().unwrap();
            step.wait();
            // The count goes on, because the library has stayed loaded.
            assert!(user.join().unwrap() >= round * 3000);
        });
    }
}

#[cfg(target_os = "linux")]
mod unix {
    use super::*;
    use std::ffi::c_void;
    use std::ptr;
    use std::sync::Mutex;
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

    static FROM_BEFORE_MAIN: Mutex<Vec<Block>> = Mutex::new(Vec::new());

    /// It comes before the heap's own constructor.
    #[used]
    #[unsafe(link_section = ".init_array.00100")]
    static CONSTRUCTOR: extern "C" fn() = {
        extern "C" fn construct() {
            if crate::harness::current_case().contains("constructors_allocate") {
                FROM_BEFORE_MAIN.lock().unwrap().extend(some_blocks());
            }
        }
        construct
    };

    pub fn constructors_allocate() {
        let blocks = std::mem::take(&mut *FROM_BEFORE_MAIN.lock().unwrap());
        assert_eq!(blocks.iter().map(Block::check).count(), 4);
    }

    /// Such a thread is past every hook, so a later one has to notice that it is gone.
    pub fn the_last_key_destructor_is_a_threads_first_use() {
        static KEY: AtomicU32 = AtomicU32::new(0);
        extern "C" fn next_round(round: *mut c_void) -> *mut c_void {
            // SAFETY: the key exists, and its value is only a number.
            unsafe { libc::pthread_setspecific(KEY.load(Relaxed), round.wrapping_add(1)) };
            ptr::null_mut()
        }
        extern "C" fn destructor(round: *mut c_void) {
            match round.addr() {
                4 => drop(some_blocks()),
                _ => _ = next_round(round),
            }
        }
        let before = HEAP.stats().num_allocs;
        // SAFETY: each handle is written before it is used, and each thread is joined once.
        unsafe {
            assert_eq!(libc::pthread_key_create(KEY.as_ptr(), Some(destructor)), 0);
            for _ in 0..500 {
                let (mut thread, none) = (std::mem::zeroed(), ptr::null_mut());
                assert_eq!(libc::pthread_create(&mut thread, ptr::null(), next_round, none), 0);
                assert_eq!(libc::pthread_join(thread, ptr::null_mut()), 0);
            }
        }
        assert_eq!(HEAP.stats().num_allocs - before, 2000);
        assert!(HEAP.stats().max_bytes_held < 16 * MIB, "{}", HEAP.report());
    }
}
