//! Forks, with other threads in the middle of the heap.

use crate::block::Block;
use crate::harness::{Case, case, wait_until};
use crate::lifecycle::some_blocks;
use crate::limit::fill_to;
use crate::{HEAP, KIB, MIB};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

pub fn cases() -> Vec<Case> {
    let cases = [
        case(children_allocate_while_threads_were_busy),
        case(children_allocate_while_threads_were_busy).env("MILLPOND_TRACKING", "1"),
        case(other_libraries_handlers_allocate),
        case(a_child_does_not_wait_for_threads_that_it_lacks).pooled(),
        case(a_childs_listeners_still_run).pooled(),
    ];
    cases.map(Case::native).into()
}

pub fn in_child(work: impl FnOnce()) {
    // SAFETY: the child runs only `work` and then exits, and the parent waits for its own child.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(60);
            libc::_exit(catch_unwind(AssertUnwindSafe(work)).is_err().into());
        }
        let mut status = -1;
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
    }
}

fn leave_the_fast_path() {
    drop((Block::many(700, 200 * KIB), some_blocks(), Block::try_new(3 * MIB, 8)));
}

fn children_allocate_while_threads_were_busy() {
    static IS_OVER: AtomicBool = AtomicBool::new(false);
    let works = [leave_the_fast_path, leave_the_fast_path, || _ = HEAP.trim()];
    let busy = works.map(|work| {
        thread::spawn(move || {
            while !IS_OVER.load(Relaxed) {
                work();
            }
        })
    });
    let mut inherited = Some(thread::spawn(|| Block::many(100, MIB)).join().unwrap());
    for _ in 0..40 {
        in_child(|| {
            inherited.take().unwrap().iter().for_each(Block::check);
            leave_the_fast_path();
            HEAP.trim();
            thread::spawn(leave_the_fast_path).join().unwrap();
        });
    }
    IS_OVER.store(true, Relaxed);
    busy.into_iter().for_each(|thread| thread.join().unwrap());
}

static HANDLER_CALLS: AtomicUsize = AtomicUsize::new(0);

extern "C" fn register_handlers() {
    extern "C" fn handler() {
        leave_the_fast_path();
        HANDLER_CALLS.fetch_add(1, Relaxed);
    }
    // SAFETY: the handler is valid for the life of the process.
    unsafe { libc::pthread_atfork(Some(handler), Some(handler), Some(handler)) };
}

/// Handlers that are registered before the heap's run while it holds its locks.
#[used]
#[unsafe(link_section = ".init_array.00099")]
static BEFORE_THE_HEAP: extern "C" fn() = {
    extern "C" fn register_if_wanted() {
        // SAFETY: the result is null or a C string, and there is no other thread yet.
        let case = unsafe { libc::getenv(c"HOST_TEST_CASE".as_ptr()).as_ref() };
        // SAFETY: as above.
        let case = case.map(|name| unsafe { std::ffi::CStr::from_ptr(name) });
        if case == Some(c"fork::other_libraries_handlers_allocate") {
            register_handlers();
        }
    }
    register_if_wanted
};

fn other_libraries_handlers_allocate() {
    register_handlers();
    in_child(|| assert_eq!(HANDLER_CALLS.load(Relaxed), 4));
    assert_eq!(HANDLER_CALLS.load(Relaxed), 4);
}

fn a_child_does_not_wait_for_threads_that_it_lacks() {
    thread::spawn(thread::park);
    in_child(|| {
        let _blocks = fill_to(32 * MIB, MIB);
        HEAP.set_retry(Duration::MAX);
        assert!(Block::try_new(2 * MIB, 8).is_none());
    });
}

fn a_childs_listeners_still_run() {
    static WAS_TOLD: AtomicBool = AtomicBool::new(false);
    let _guard = HEAP.on_pressure(|_| WAS_TOLD.store(true, Relaxed));
    in_child(|| {
        HEAP.set_limit(Some(32 * MIB));
        let _blocks = Block::many(MIB, 29 * MIB);
        wait_until(|| WAS_TOLD.load(Relaxed));
    });
    assert!(!WAS_TOLD.load(Relaxed));
}
