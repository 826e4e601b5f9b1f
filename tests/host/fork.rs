//! Forks, with other threads in the middle of the heap.

use crate::block::Block;
use crate::harness::{Case, add_idle_thread, case, current_case, wait_until};
use crate::lifecycle::some_blocks;
use crate::limit::fill_to;
use crate::{HEAP, KIB, MIB};
use millpond::Pressure;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;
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
        case(a_child_does_not_queue_behind_its_parents_waiters).pooled(),
        case(pressure_needs_none_of_the_heaps_locks),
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
        if current_case() == "fork::other_libraries_handlers_allocate" {
            register_handlers();
        } else if current_case() == "fork::pressure_needs_none_of_the_heaps_locks" {
            // SAFETY: the handler is valid for the life of the process.
            unsafe { libc::pthread_atfork(Some(have_pressure_asked), None, None) };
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
    add_idle_thread();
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

fn a_child_does_not_queue_behind_its_parents_waiters() {
    let _held = Block::filled(20 * MIB);
    HEAP.set_retry(Duration::MAX);
    HEAP.set_limit(Some(32 * MIB));
    let waiter = thread::spawn(|| Block::filled(20 * MIB).check());
    wait_until(|| HEAP.pressure() == Pressure::Critical);
    for _ in 0..10 {
        in_child(|| {
            assert_eq!(HEAP.pressure(), Pressure::Normal);
            Block::filled(8 * MIB).check();
        });
    }
    HEAP.set_limit(None);
    waiter.join().unwrap();
}

static PRESSURE_STEP: Barrier = Barrier::new(2);

extern "C" fn have_pressure_asked() {
    PRESSURE_STEP.wait();
    PRESSURE_STEP.wait();
}

/// It is asked while the forking thread has them all.
fn pressure_needs_none_of_the_heaps_locks() {
    let _blocks = Block::many(4 * KIB, 16 * MIB);
    let asker = thread::spawn(|| {
        PRESSURE_STEP.wait();
        (PRESSURE_STEP.wait(), HEAP.pressure(), PRESSURE_STEP.wait()).1
    });
    PRESSURE_STEP.wait();
    HEAP.set_limit(Some(17 * MIB));
    in_child(|| ());
    HEAP.set_limit(None);
    assert_eq!(asker.join().unwrap(), Pressure::High);
}
