//! What replacing `malloc` has to know of the C library, on Linux.

use core::ffi::c_char;

/// Whether the environment can be read. It cannot while the loader starts a program.
pub(crate) fn has_environment() -> bool {
    unsafe extern "C" {
        static mut environ: *const *const c_char;
    }
    // SAFETY: whoever changes the environment must rule out concurrent readers.
    unsafe { !environ.is_null() }
}

/// glibc's own allocator, which a dynamically linked program still has under these names.
#[cfg(all(target_env = "gnu", not(target_feature = "crt-static")))]
pub(crate) mod glibc_malloc {
    use core::ffi::c_int;

    unsafe extern "C" {
        pub(crate) safe fn __libc_calloc(count: usize, size: usize) -> *mut u8;
        pub(crate) safe fn __libc_memalign(align: usize, size: usize) -> *mut u8;
        pub(crate) fn __libc_realloc(block: *mut u8, size: usize) -> *mut u8;
        pub(crate) fn __libc_free(block: *mut u8);
        pub(crate) safe fn __libc_mallopt(option: c_int, value: c_int) -> c_int;
    }
}

/// glibc's `fork` locks the list of streams after the handlers have run, and a thread that holds
/// the list may be waiting for a stream whose holder is in `malloc`. So the heap's handler locks the
/// list before its own locks. The lock is recursive.
#[cfg(target_env = "gnu")]
pub(crate) mod streams {
    unsafe extern "C" {
        fn _IO_list_lock();
        fn _IO_list_unlock();
        fn _IO_list_resetlock();
    }

    pub(crate) fn lock_for_fork() {
        // SAFETY: it has no preconditions.
        unsafe { _IO_list_lock() };
    }

    /// # Safety
    ///
    /// This thread called `lock_for_fork`, and has just forked.
    pub(crate) unsafe fn unlock_after_fork(in_child: bool) {
        // SAFETY: a child has no other thread, and in the parent this one holds the lock.
        unsafe { if in_child { _IO_list_resetlock() } else { _IO_list_unlock() } }
    }
}

/// Runs `calls` and puts `errno` back.
pub(crate) fn keeping_errno<R>(calls: impl FnOnce() -> R) -> R {
    // SAFETY: the location is valid for as long as this thread runs.
    let before = unsafe { *libc::__errno_location() };
    let result = calls();
    // SAFETY: as above.
    unsafe { *libc::__errno_location() = before };
    result
}

/// Whether this code is in a shared library, as opposed to the executable.
pub(crate) fn is_in_shared_library() -> bool {
    let base_of = |address: usize| {
        // SAFETY: a `Dl_info` is plain pointers, and `dladdr` accepts any address.
        unsafe {
            let mut info: libc::Dl_info = core::mem::zeroed();
            (libc::dladdr(address as *const _, &mut info) != 0).then_some(info.dli_fbase)
        }
    };
    // SAFETY: `getauxval` has no preconditions.
    let in_program = unsafe { libc::getauxval(libc::AT_PHDR) } as usize;
    base_of(is_in_shared_library as *const () as usize) != base_of(in_program)
}
