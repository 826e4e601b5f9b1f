//! Arranging for the output at exit.
//!
//! The loader does it, so that a program which uses only the device heap gets its output too.

use crate::sys::sync::AtomicBool;
use crate::sys::sync::Ordering::Relaxed;
use crate::{observe, sys};

sys::run_at_load!(arrange_output);

/// Also called from the first allocation, for systems whose loader runs nothing.
#[inline]
pub(super) extern "C" fn arrange_output() {
    static IS_ARRANGED: AtomicBool = AtomicBool::new(false);
    // ORDERING: Relaxed. It only picks one caller.
    if !IS_ARRANGED.load(Relaxed) && !IS_ARRANGED.swap(true, Relaxed) {
        sys::at_exit(observe::write_at_exit);
    }
}
