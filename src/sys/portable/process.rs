//! The clock, the machine, and the life of the process.

use crate::sys::sync::AtomicU64;
use crate::sys::sync::Ordering::Relaxed;
use core::time::Duration;
use std::time::Instant;

/// Without a clock, the time is the sum of the sleeps, so that a deadline still comes.
// ORDERING: Relaxed throughout. Only a figure.
static MICROS_SLEPT: AtomicU64 = AtomicU64::new(0);

/// Time since some fixed moment. It never goes back.
pub(crate) fn now() -> Duration {
    static START: spin::Once<Instant> = spin::Once::new();
    match super::IS_BARE {
        true => Duration::from_micros(MICROS_SLEPT.load(Relaxed)),
        false => START.call_once(Instant::now).elapsed(),
    }
}

pub(super) fn sleep(time: Duration) {
    match super::IS_BARE {
        true => _ = MICROS_SLEPT.fetch_add(time.as_micros() as u64 + 1, Relaxed),
        false => std::thread::sleep(time),
    }
}

pub(crate) fn process_id() -> u32 {
    if cfg!(any(unix, windows)) && !cfg!(miri) { std::process::id() } else { 1 }
}

/// Whether the program has more rights than whoever set its environment, as under set-uid.
pub(crate) fn is_privileged() -> bool {
    #[cfg(all(unix, not(miri)))]
    // SAFETY: these have no preconditions.
    return unsafe { libc::getuid() != libc::geteuid() || libc::getgid() != libc::getegid() };
    #[cfg(not(all(unix, not(miri))))]
    false
}

pub(crate) fn physical_memory() -> Option<usize> {
    #[cfg(all(any(target_os = "linux", target_os = "android", target_os = "freebsd"), not(miri)))]
    {
        // SAFETY: `sysconf` has no preconditions.
        let read = |name| usize::try_from(unsafe { libc::sysconf(name) }).ok();
        Some(read(libc::_SC_PHYS_PAGES)?.saturating_mul(read(libc::_SC_PAGESIZE)?))
    }
    #[cfg(any(not(any(target_os = "linux", target_os = "android", target_os = "freebsd")), miri))]
    None
}

/// Registers handlers that run before a fork, and after it in the parent and in the child.
#[allow(unused_variables, reason = "most of these systems cannot fork")]
pub(crate) fn at_fork(before: extern "C" fn(), parent: extern "C" fn(), child: extern "C" fn()) {
    #[cfg(all(any(target_os = "linux", target_os = "android", target_os = "freebsd"), not(miri)))]
    // SAFETY: the C library drops the handlers if the library that holds them is unloaded.
    unsafe {
        libc::pthread_atfork(Some(before), Some(parent), Some(child));
    }
}

/// Has `exit` call `handler`, where there is a C library.
#[allow(unused_variables, reason = "some of these systems have none")]
pub(crate) fn at_exit(handler: extern "C" fn()) {
    #[cfg(all(any(unix, windows), not(miri)))]
    // SAFETY: the C library runs the handler before it unloads the library that holds it.
    unsafe {
        libc::atexit(handler);
    }
}

/// No thread has a hook here, so only pressure listeners need their library to stay loaded.
pub(crate) fn keep_library_loaded() {}
