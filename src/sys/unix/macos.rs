//! What is particular to macOS.

pub(crate) use crate::sys::plain_pages::{
    collapse, has_huge_pages, remap, resident_pages, set_huge_pages,
};
pub(crate) use libc::__error as errno_location;

use super::keeping_errno;
use crate::sys::require_whole_pages;
use core::ffi::{CStr, c_char, c_int, c_void};
use core::ptr::{self, NonNull};
use core::sync::atomic::AtomicU32;
use core::time::Duration;

const COMPARE_AND_WAIT: u32 = 1;
const WAKE_ALL: u32 = 0x100;
const NO_ERRNO: u32 = 0x0100_0000;

// The `ulock` calls are the ones that the system's libc++ waits on atomics with.
unsafe extern "C" {
    fn __ulock_wait(operation: u32, word: *mut c_void, expected: u64, micros: u32) -> c_int;
    fn __ulock_wake(operation: u32, word: *mut c_void, value: u64) -> c_int;
    safe fn _NSGetMachExecuteHeader() -> *const c_void;
    safe fn issetugid() -> c_int;
}

pub(crate) fn environment() -> *const *const c_char {
    // SAFETY: the location is always valid, and whoever changes it must rule out readers.
    unsafe { *libc::_NSGetEnviron() }.cast_const().cast()
}

/// Whether the program has more rights than whoever set its environment, as under set-uid.
pub(crate) fn is_privileged() -> bool {
    issetugid() != 0
}

/// Swap grows on demand, so it has no size.
pub(crate) fn memory_and_swap() -> Option<(usize, usize)> {
    let (mut bytes, mut len) = (0_usize, size_of::<usize>());
    let (name, value) = (c"hw.memsize".as_ptr(), (&raw mut bytes).cast());
    // SAFETY: the kernel writes at most `len` bytes to `bytes`.
    let read = || unsafe { libc::sysctlbyname(name, value, &mut len, ptr::null_mut(), 0) };
    (keeping_errno(read) == 0).then_some((bytes, 1 << 46))
}

/// An address in the executable, as opposed to a shared library.
pub(crate) fn place_in_program() -> usize {
    _NSGetMachExecuteHeader().addr()
}

/// Frees pages, which then read as zero. No advice promises that here, so they are mapped anew.
///
/// # Safety
///
/// The range is whole mapped pages whose contents nobody needs.
pub(crate) unsafe fn purge(start: NonNull<u8>, size: usize) -> bool {
    require_whole_pages(start, size);
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let kind = libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_FIXED;
    // SAFETY: the mapping replaces only the caller's pages, in one step.
    let map = || unsafe { libc::mmap(start.as_ptr().cast(), size, access, kind, -1, 0) };
    keeping_errno(map) != libc::MAP_FAILED
}

pub(crate) fn kernel_thread_id() -> u32 {
    // SAFETY: the calling thread's handle is valid.
    unsafe { libc::pthread_mach_thread_np(libc::pthread_self()) }
}

/// There is no cheap, certain test, so a cache whose thread missed its exit hook is not adopted.
pub(crate) fn thread_is_gone(_kernel_id: u32) -> bool {
    false
}

/// Whether the process has threads besides the caller and `ignored` others. `true` if unknown.
pub(crate) fn has_other_threads(ignored: usize) -> bool {
    let size = size_of::<libc::proc_taskinfo>() as c_int;
    // SAFETY: a `proc_taskinfo` is plain integers, and the kernel writes at most one.
    keeping_errno(|| unsafe {
        let mut info: libc::proc_taskinfo = core::mem::zeroed();
        let place = (&raw mut info).cast();
        let written = libc::proc_pidinfo(libc::getpid(), libc::PROC_PIDTASKINFO, 0, place, size);
        written != size || info.pti_threadnum as usize > ignored + 1
    })
}

/// # Safety
///
/// Nothing is asked: here a thread can name only itself.
pub(crate) unsafe fn name_thread(_thread: libc::pthread_t, _name: &CStr) {}

pub(crate) fn futex_wait(word: &AtomicU32, expected: u32, timeout: Option<Duration>) {
    // Zero means no time-out.
    let micros = timeout.map_or(0, |time| time.as_micros().clamp(1, u32::MAX.into()) as u32);
    let word = word.as_ptr().cast();
    // SAFETY: the kernel only reads the word, which outlives the call.
    unsafe { __ulock_wait(COMPARE_AND_WAIT | NO_ERRNO, word, expected.into(), micros) };
}

pub(crate) fn futex_wake(word: &AtomicU32, count: i32) {
    let all = if count == 1 { 0 } else { WAKE_ALL };
    // SAFETY: the kernel uses the address only as a key.
    unsafe { __ulock_wake(COMPARE_AND_WAIT | NO_ERRNO | all, word.as_ptr().cast(), 0) };
}

pub(crate) fn register_for_fences() -> bool {
    false
}

/// macOS has no such call, so the blocks in a sleeping thread's bins stay there.
pub(crate) fn fence_all_threads() -> bool {
    false
}

pub(crate) fn cpu_count() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    keeping_errno(|| unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }).max(1) as usize
}

pub(crate) fn resident_bytes() -> Option<usize> {
    unsafe extern "C" {
        static mach_task_self_: libc::mach_port_t;
    }
    let (flavour, mut words) = (libc::MACH_TASK_BASIC_INFO, libc::MACH_TASK_BASIC_INFO_COUNT);
    // SAFETY: the structure is plain integers, and the kernel writes at most `words` of it.
    unsafe {
        let mut info: libc::mach_task_basic_info = core::mem::zeroed();
        let failed = libc::task_info(mach_task_self_, flavour, (&raw mut info).cast(), &mut words);
        (failed == 0).then_some(info.resident_size as usize)
    }
}
