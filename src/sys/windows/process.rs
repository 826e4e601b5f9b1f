//! The clock, the machine, and the life of the process.

use super::{api, keeping_error};
use core::ptr;
use core::time::Duration;

/// Time since some fixed moment. It never goes back.
pub(crate) fn now() -> Duration {
    let (mut ticks, mut per_second) = (0, 1);
    api::QueryPerformanceCounter(&mut ticks);
    api::QueryPerformanceFrequency(&mut per_second);
    Duration::from_nanos((ticks as u128 * 1_000_000_000 / per_second.max(1) as u128) as u64)
}

pub(crate) fn process_id() -> u32 {
    api::GetCurrentProcessId()
}

/// Windows has no set-uid.
pub(crate) fn is_privileged() -> bool {
    false
}

pub(crate) fn physical_memory() -> Option<usize> {
    memory_status().map(|status| status.physical as usize)
}

pub(super) fn memory_status() -> Option<api::MemoryStatus> {
    let length = size_of::<api::MemoryStatus>() as u32;
    let mut status = api::MemoryStatus { length, ..Default::default() };
    // SAFETY: the structure states its own length.
    (keeping_error(|| unsafe { api::GlobalMemoryStatusEx(&mut status) }) != 0).then_some(status)
}

/// Windows has no fork.
pub(crate) fn at_fork(_: extern "C" fn(), _: extern "C" fn(), _: extern "C" fn()) {}

/// Has the C runtime call `handler` when `main` returns.
pub(crate) fn at_exit(handler: extern "C" fn()) {
    // SAFETY: `keep_library_loaded` keeps the handler callable.
    keeping_error(|| unsafe { libc::atexit(handler) });
}

/// If this code is in a DLL, makes `FreeLibrary` leave it loaded. Thread destructors and helper
/// threads run it later, and blocks from its heap may still be live.
pub(crate) fn keep_library_loaded() {
    const PIN_BY_ADDRESS: u32 = 1 | 4;
    let place = keep_library_loaded as *const u16;
    // SAFETY: with these flags the pointer is only looked up, never read.
    keeping_error(|| unsafe {
        api::GetModuleHandleExW(PIN_BY_ADDRESS, place, &mut ptr::null_mut())
    });
}
