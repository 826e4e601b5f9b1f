//! Walking the calling thread's stack.

#[cfg(all(target_os = "linux", target_arch = "x86_64", target_pointer_width = "64", not(miri)))]
mod by_rules;

use super::call_stacks::MOST_FRAMES;
use crate::sys::reentry;
use core::cell::Cell;

/// How the path of this file ends. Every stack has a frame in it, which tells where the debug
/// information puts the allocator's source.
pub(crate) const FILE: &str = "src/accounts/samples/walk/mod.rs";

std::thread_local! {
    static IS_WALKING: Cell<bool> = const { Cell::new(false) };
}

/// Calls `record` with the innermost return addresses, unless this thread must not walk now.
#[inline(never)]
pub(crate) fn with_stack(record: impl FnOnce(&[usize])) {
    if !reentry::may_walk_stack() || IS_WALKING.replace(true) {
        return;
    }
    let mut frames = [0; MOST_FRAMES];
    let depth = reentry::aside(|| {
        #[cfg(all(
            target_os = "linux",
            target_arch = "x86_64",
            target_pointer_width = "64",
            not(miri)
        ))]
        if let Some(depth) = by_rules::walk(&mut frames) {
            return depth;
        }
        unwind(&mut frames)
    });
    record(&frames[..depth]);
    IS_WALKING.set(false);
}

/// Fills `frames` through the system's unwinder, and returns how many there are.
#[inline(never)]
fn unwind(frames: &mut [usize]) -> usize {
    let mut depth = 0;
    let step = |frame: &backtrace::Frame| {
        let address = frame.ip().addr();
        if address != 0 {
            (frames[depth], depth) = (address, depth + 1);
        }
        address != 0 && depth < frames.len()
    };
    // 32-bit Windows unwinds through a library that only one thread may be in.
    #[cfg(all(windows, target_pointer_width = "32"))]
    backtrace::trace(step);
    // SAFETY: every other unwinder is thread-safe. The crate's lock is not taken, because its
    // holder may be waiting for memory that this thread would free.
    #[cfg(not(all(windows, target_pointer_width = "32")))]
    unsafe {
        backtrace::trace_unsynchronized(step);
    }
    depth
}
