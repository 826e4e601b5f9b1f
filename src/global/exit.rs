//! Arranging for the output at exit.
//!
//! The loader does it, so that a program which uses only the device heap gets its output too.

use crate::sys::sync::AtomicBool;
use crate::sys::sync::Ordering::Relaxed;
use crate::{host, observe, sys};

sys::run_at_load!(arrange_once);

/// Called from the first allocation, for systems whose loader runs nothing.
#[inline]
pub(super) fn arrange_output() {
    // The caller of C's `malloc` may be `atexit`, with its lock held.
    if !host::process::serves_c() {
        arrange_once();
    }
}

#[inline]
extern "C" fn arrange_once() {
    static IS_ARRANGED: AtomicBool = AtomicBool::new(false);
    // ORDERING: Relaxed. It only picks one caller.
    if !IS_ARRANGED.load(Relaxed) && !IS_ARRANGED.swap(true, Relaxed) {
        sys::reentry::aside(|| sys::at_exit(observe::write_at_exit));
    }
}
