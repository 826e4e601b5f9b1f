//! The clock, the machine, and the life of the process.

use super::keeping_errno;
use core::mem;
use core::time::Duration;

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

/// Whether the program has more rights than whoever set its environment, as under set-uid.
pub(crate) fn is_privileged() -> bool {
    // SAFETY: `getauxval` has no preconditions.
    keeping_errno(|| unsafe { libc::getauxval(libc::AT_SECURE) }) != 0
}

pub(crate) fn physical_memory() -> Option<usize> {
    memory_and_swap().map(|(memory, _)| memory)
}

pub(super) fn memory_and_swap() -> Option<(usize, usize)> {
    // SAFETY: a `sysinfo` is plain integers.
    let mut info: libc::sysinfo = unsafe { mem::zeroed() };
    // SAFETY: the kernel writes one `sysinfo`.
    let failed = keeping_errno(|| unsafe { libc::sysinfo(&mut info) });
    let bytes = |units| (units as usize).saturating_mul(info.mem_unit as usize);
    (failed == 0).then(|| (bytes(info.totalram), bytes(info.totalswap)))
}

/// Registers handlers that run before a fork, and after it in the parent and in the child.
pub(crate) fn at_fork(before: extern "C" fn(), parent: extern "C" fn(), child: extern "C" fn()) {
    // SAFETY: the C library drops the handlers if the library that holds them is unloaded.
    keeping_errno(|| unsafe { libc::pthread_atfork(Some(before), Some(parent), Some(child)) });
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
        // SAFETY: `getauxval` has no preconditions.
        let program = object_at(unsafe { libc::getauxval(libc::AT_PHDR) } as usize);
        if program.is_none_or(|program| program.dli_fbase != ours.dli_fbase) {
            let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
            // SAFETY: the name is the loader's own, and NOLOAD runs no new code.
            unsafe { libc::dlopen(ours.dli_fname, flags) };
        }
    });
}

/// Has the loader call an `extern "C" fn()` before the constructors of other Rust code.
macro_rules! run_at_load {
    ($function:path) => {
        #[used]
        #[unsafe(link_section = ".init_array.00101")]
        static RUN_AT_LOAD: extern "C" fn() = $function;
    };
}

pub(crate) use run_at_load;
