//! Starting threads, and hearing of their end.

use super::{keeping_errno, kernel};
use crate::sys::StackSize;
use crate::sys::reentry::aside;
use core::ffi::{CStr, c_void};
use core::{mem, ptr};

#[cfg(target_os = "macos")]
pub(crate) use kernel::resident_bytes;
pub(crate) use kernel::{
    cpu_count, fence_all_threads, futex_wait, futex_wake, has_other_threads, kernel_thread_id,
    register_for_fences, thread_is_gone,
};

/// A number, never zero, that no other running thread has. A forked child's thread keeps it.
pub(crate) fn current_thread() -> usize {
    // SAFETY: `pthread_self` has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

/// Runs a function as a thread ends, after its `thread_local!` destructors.
#[derive(Clone, Copy)]
pub(crate) struct ExitHook(libc::pthread_key_t);

impl ExitHook {
    pub(crate) fn new(at_exit: extern "C" fn(*mut c_void)) -> Option<Self> {
        let mut key = 0;
        // SAFETY: `key` is writable, and `keep_library_loaded` keeps `at_exit` callable.
        (unsafe { libc::pthread_key_create(&mut key, Some(at_exit)) } == 0).then_some(Self(key))
    }

    /// Asks for a call with `value` on this thread. One that is past its last round of destructors
    /// gets none.
    pub(crate) fn arm(self, value: *const c_void) {
        // SAFETY: the key is never deleted, and its value is never read through.
        aside(|| keeping_errno(|| unsafe { libc::pthread_setspecific(self.0, value) }));
    }
}

/// Starts a detached thread that handles no signals, without calling the global allocator.
///
/// # Safety
///
/// It must be sound to call `run(argument)` on another thread.
pub(crate) unsafe fn spawn(
    name: &'static CStr,
    stack: StackSize,
    run: extern "C" fn(*mut c_void) -> *mut c_void,
    argument: *mut c_void,
) -> bool {
    // SAFETY: each C structure is initialised by its own function before use, and the caller
    // vouches for `run`. The thread is named before it is detached, while its handle is valid.
    let start = || unsafe {
        let (mut all, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let (mut attributes, mut thread) = (mem::zeroed(), mem::zeroed());
        libc::pthread_attr_init(&mut attributes);
        libc::pthread_attr_setstacksize(&mut attributes, stack as usize);
        let mut error = libc::pthread_create(&mut thread, &attributes, run, argument);
        if error == libc::EINVAL {
            // The program's thread-locals do not fit that stack.
            error = libc::pthread_create(&mut thread, ptr::null(), run, argument);
        }
        libc::pthread_attr_destroy(&mut attributes);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        if error == 0 {
            kernel::name_thread(thread, name);
            libc::pthread_detach(thread);
        }
        error == 0
    };
    aside(|| keeping_errno(start))
}
