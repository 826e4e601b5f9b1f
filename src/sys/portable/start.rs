//! Starting a helper thread.
//!
//! A thread of std's allocates before it runs our code, and so before it can be exempt from the
//! limit. On a full heap that aborts, so the C library starts the thread where it can.

use crate::sys::StackSize;
use core::ffi::{CStr, c_void};
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

type Run = extern "C" fn(*mut c_void) -> *mut c_void;

/// Starts a detached thread. Unlike the other systems' it may allocate, so it never tries again
/// after a failure: that later call would come from inside an allocation.
///
/// # Safety
///
/// It must be sound to call `run(argument)` on another thread.
pub(crate) unsafe fn spawn(
    name: &'static CStr,
    stack: StackSize,
    run: Run,
    argument: *mut c_void,
) -> bool {
    // ORDERING: Relaxed throughout. A hint.
    static HAS_FAILED: AtomicBool = AtomicBool::new(false);
    if HAS_FAILED.load(Relaxed) {
        return false;
    }
    // SAFETY: the caller vouches for `run`.
    let started = unsafe { create(name, stack as usize, run, argument) };
    HAS_FAILED.fetch_or(!started, Relaxed);
    started
}

/// # Safety
///
/// As for `spawn`.
#[cfg(all(unix, not(miri)))]
unsafe fn create(_name: &CStr, stack: usize, run: Run, argument: *mut c_void) -> bool {
    // SAFETY: the attributes are initialised before use, and the handle is valid until it is
    // detached. The caller vouches for `run`.
    unsafe {
        let (mut attributes, mut thread) = (core::mem::zeroed(), core::mem::zeroed());
        if libc::pthread_attr_init(&mut attributes) != 0 {
            return false;
        }
        libc::pthread_attr_setstacksize(&mut attributes, stack as _);
        let started = libc::pthread_create(&mut thread, &attributes, run, argument) == 0;
        libc::pthread_attr_destroy(&mut attributes);
        if started {
            #[cfg(target_os = "linux")]
            libc::pthread_setname_np(thread, _name.as_ptr());
            libc::pthread_detach(thread);
        }
        started
    }
}

/// The thread gets no name, since it would allocate a copy of that.
///
/// # Safety
///
/// As for `spawn`.
#[cfg(not(all(unix, not(miri))))]
unsafe fn create(_name: &CStr, stack: usize, run: Run, argument: *mut c_void) -> bool {
    let argument = argument.expose_provenance();
    let work = move || _ = run(core::ptr::with_exposed_provenance_mut(argument));
    std::thread::Builder::new().stack_size(stack).spawn(work).is_ok()
}
