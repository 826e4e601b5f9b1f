//! Which signals a helper thread takes: none that is meant for the program, unless it is running
//! the program's code.

use super::kernel;
use core::ffi::c_int;
use core::{mem, ptr};

/// These come from the thread's own doing. If one is blocked, the kernel skips its handler and
/// kills the process.
const FAULTS: [c_int; 6] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGTRAP, libc::SIGSYS];

/// The signals that a thread blocks.
#[derive(Clone, Copy)]
pub(crate) struct SignalMask(libc::sigset_t);

impl SignalMask {
    pub(crate) fn current() -> Self {
        // SAFETY: a set is plain integers, and the call only writes it.
        unsafe {
            let mut set = mem::zeroed();
            libc::pthread_sigmask(libc::SIG_BLOCK, ptr::null(), &mut set);
            Self(set)
        }
    }

    pub(super) fn all_but_faults() -> Self {
        // SAFETY: a set is plain integers, and the call only writes it.
        let all = unsafe {
            let mut set = mem::zeroed();
            libc::sigfillset(&mut set);
            set
        };
        Self(all).without_faults()
    }

    fn without_faults(mut self) -> Self {
        // SAFETY: the set is initialised.
        FAULTS.into_iter().for_each(|fault| _ = unsafe { libc::sigdelset(&mut self.0, fault) });
        self
    }

    /// Makes this the calling thread's mask, and returns the one before.
    pub(super) fn apply(self) -> Self {
        let mut before = self;
        // SAFETY: both sets are initialised.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, &mut before.0) };
        before
    }

    /// Runs the program's code under this mask, which any child that it starts inherits. What the
    /// main thread has blocked since stays blocked, as the program may be waiting for it.
    pub(crate) fn apply_during(mut self, work: impl FnOnce()) {
        // Starting a thread or a process blocks everything for a moment, and no program would wait
        // for a signal as obscure as this.
        let is_lasting = |bits: &u64| bits >> (libc::SIGVTALRM - 1) & 1 == 0;
        let bits = kernel::blocked_in_main_thread().filter(is_lasting).unwrap_or(0);
        for signal in (1..=64).filter(|signal| bits >> (signal - 1) & 1 != 0) {
            // SAFETY: the set is initialised, and a number that is no signal is refused.
            unsafe { libc::sigaddset(&mut self.0, signal) };
        }
        let before = self.without_faults().apply();
        work();
        before.apply();
    }
}
