//! The one thread that returns free memory while the program's own threads are idle.
//!
//! Every atomic here is Relaxed: the state only decides when to look, and the heap's own
//! synchronisation covers what is found.

use crate::host::{HEAP, upkeep};
use crate::sys;
use crate::sys::sync::Futex;
use crate::sys::sync::Ordering::Relaxed;
use core::ffi::c_void;

const NOT_STARTED: u32 = 0;
const STARTING: u32 = 1;
const AWAKE: u32 = 2;
const ASLEEP: u32 = 3;
const UNAVAILABLE: u32 = 4;

/// Memory can stay that will not go, such as locked pages. Two rounds age it and purge it, and two
/// more do the same for what a thread's cache held.
const FRUITLESS_ROUNDS: u32 = 5;

static STATE: Futex = Futex::new(NOT_STARTED);

/// Whether the thread runs. Wakes it if it sleeps.
#[inline]
pub(in crate::host) fn rouse() -> bool {
    let state = STATE.load(Relaxed);
    if state == ASLEEP && STATE.compare_exchange(ASLEEP, AWAKE, Relaxed, Relaxed).is_ok() {
        STATE.wake_one();
    }
    state == AWAKE || state == ASLEEP
}

pub(in crate::host) fn is_running() -> bool {
    matches!(STATE.load(Relaxed), AWAKE | ASLEEP)
}

/// Starts the thread, unless that has been tried.
pub(in crate::host) fn start() {
    if STATE.load(Relaxed) == NOT_STARTED
        && sys::reentry::may_spawn()
        && STATE.compare_exchange(NOT_STARTED, STARTING, Relaxed, Relaxed).is_ok()
    {
        // SAFETY: `run` ignores its argument, and uses only statics.
        let started = unsafe {
            sys::spawn(c"millpond-purge", sys::StackSize::Small, run, core::ptr::null_mut())
        };
        let _ = STATE.compare_exchange(
            STARTING,
            if started { AWAKE } else { UNAVAILABLE },
            Relaxed,
            Relaxed,
        );
    }
}

/// A forked child has no such thread.
pub(in crate::host) fn forget() {
    STATE.store(NOT_STARTED, Relaxed);
}

extern "C" fn run(_: *mut c_void) -> *mut c_void {
    let pause = Futex::new(0);
    loop {
        STATE.store(AWAKE, Relaxed);
        let mut fruitless = 0;
        // Rounds go on for a while after the state says asleep, so a thread that freed memory
        // just before it could see that is not missed.
        while fruitless < FRUITLESS_ROUNDS {
            pause.wait(0, Some(upkeep::period()));
            let was_roused = STATE.swap(ASLEEP, Relaxed) == AWAKE;
            let was_fruitful = upkeep::decay_with_time(None);
            fruitless = if was_roused || was_fruitful { 0 } else { fruitless + 1 };
            if fruitless >= 2 && !upkeep::has_surplus() && !HEAP.threads_keep_anything() {
                break;
            }
        }
        while STATE.load(Relaxed) == ASLEEP {
            STATE.wait(ASLEEP, None);
        }
    }
}
