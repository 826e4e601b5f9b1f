//! The clock, the machine, and the life of the process.

use super::keeping_errno;
use super::kernel::{memory_and_swap, place_in_program};
use core::mem;
use core::time::Duration;

pub(crate) use super::kernel::is_privileged;

/// Time since some fixed moment. It never goes back.
pub(crate) fn now() -> Duration {
    // SAFETY: a `timespec` is plain integers, and the kernel writes one.
    let time = unsafe {
        let mut time: libc::timespec = mem::zeroed();
        libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time);
        time
    };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

pub(crate) fn process_id() -> u32 {
    // SAFETY: `getpid` has no preconditions.
    unsafe { libc::getpid() as u32 }
}

pub(crate) fn physical_memory() -> Option<usize> {
    memory_and_swap().map(|(memory, _)| memory)
}

/// Registers handlers that run before a fork, and after it in the parent and in the child.
pub(crate) fn at_fork(before: extern "C" fn(), parent: extern "C" fn(), child: extern "C" fn()) {
    // SAFETY: the C library drops the handlers if the library that holds them is unloaded.
    keeping_errno(|| unsafe { libc::pthread_atfork(Some(before), Some(parent), Some(child)) });
}

/// Has `exit` call `handler`.
pub(crate) fn at_exit(handler: extern "C" fn()) {
    // SAFETY: `keep_library_loaded` keeps the handler callable.
    keeping_errno(|| unsafe { libc::atexit(handler) });
}

/// If this code is in a shared library, makes `dlclose` leave it loaded. Thread destructors and
/// helper threads run it later, and blocks from its heap may still be live.
pub(crate) fn keep_library_loaded() {
    let object_at = |address: usize| {
        // SAFETY: a `Dl_info` is plain pointers, and `dladdr` accepts any address.
        unsafe {
            let mut info: libc::Dl_info = mem::zeroed();
            (libc::dladdr(address as *const _, &mut info) != 0).then_some(info)
        }
    };
    keeping_errno(|| {
        let Some(ours) = object_at(keep_library_loaded as *const () as usize) else { return };
        let program = object_at(place_in_program());
        if program.is_none_or(|program| program.dli_fbase != ours.dli_fbase) {
            let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
            // SAFETY: the name is the loader's own, and NOLOAD runs no new code.
            unsafe { libc::dlopen(ours.dli_fname, flags) };
        }
    });
}
