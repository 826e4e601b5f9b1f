//! The one thread that returns free memory while the program's own threads are idle.
//!
//! It ends when it has long had nothing to return, or when the program has one thread again. Its
//! state only decides when to look, and the heap's own synchronisation covers what is found.

use crate::host::HEAP;
use crate::host::upkeep::{self, live_threads};
use crate::sys::sync::Futex;
use crate::sys::{self, Helper};
use core::cell::Cell;
use core::ffi::c_void;
use core::ptr;

/// Memory can stay that will not go, such as locked pages. Two rounds age it and purge it, and two
/// more do the same for what a thread's cache held.
const FRUITLESS_ROUNDS: u32 = 5;

static PURGER: Helper = Helper::new();

std::thread_local! {
    static IS_PURGER: Cell<bool> = const { Cell::new(false) };
}

/// Whether the thread runs. Wakes it if it sleeps.
#[inline]
pub(in crate::host) fn rouse() -> bool {
    PURGER.rouse()
}

pub(in crate::host) fn is_running() -> bool {
    PURGER.is_running()
}

/// Starts the thread, unless a start has just failed.
pub(in crate::host) fn start() {
    // An ending thread frees what the C library took for it, which must not start the next.
    if !is_running() && !IS_PURGER.get() && PURGER.may_start() {
        // SAFETY: `run` ignores its argument, and uses only statics.
        PURGER.summon(|| unsafe {
            sys::spawn(c"millpond-purge", sys::StackSize::Small, run, ptr::null_mut())
        });
    }
}

/// A forked child has no such thread.
pub(in crate::host) fn forget() {
    PURGER.enter_child();
}

extern "C" fn run(_: *mut c_void) -> *mut c_void {
    IS_PURGER.set(true);
    while purge_until_idle() {
        if PURGER.is_dismissed() {
            return ptr::null_mut();
        }
    }
    PURGER.forget();
    // Frees until now have left their memory to this thread, and no call may follow them.
    if upkeep::has_surplus() {
        HEAP.trim(None);
    }
    ptr::null_mut()
}

/// Returns `false` if the program has no more use for the thread, however busy it is.
fn purge_until_idle() -> bool {
    let (mut fruitless, mut lone_rounds) = (0, 0);
    // Rounds go on for a while after the last call, so a thread that freed memory just before it
    // could see that the call was answered is not missed.
    while fruitless < FRUITLESS_ROUNDS {
        if !pause() || lone_rounds == FRUITLESS_ROUNDS {
            return false;
        }
        let was_roused = PURGER.begin_work();
        let was_fruitful = upkeep::decay_with_time(None);
        fruitless = if was_roused || was_fruitful { 0 } else { fruitless + 1 };
        lone_rounds = if live_threads() > 1 { 0 } else { lone_rounds + 1 };
        if fruitless >= 2 && !upkeep::has_surplus() && !HEAP.threads_keep_anything() {
            break;
        }
    }
    true
}

/// Lets one period pass. Returns `false` early if the thread would be keeping the process alive,
/// or keeping it threaded for nothing.
fn pause() -> bool {
    let end = sys::now().saturating_add(upkeep::period());
    loop {
        Futex::new(0).wait(0, Some(end.saturating_sub(sys::now()).min(sys::HELPER_LINGERS)));
        let is_over = sys::now() >= end;
        match live_threads() {
            0 => return false,
            _ if is_over => return true,
            1 if !upkeep::has_surplus() => return false,
            _ => {}
        }
    }
}
