//! The Win32 calls that are used. A bindings crate would need `dlltool` with the GNU toolchain.

use core::ffi::{c_int, c_void};

pub(super) type Handle = *mut c_void;

pub(super) const MEM_COMMIT: u32 = 0x1000;
pub(super) const MEM_RESERVE: u32 = 0x2000;
pub(super) const MEM_DECOMMIT: u32 = 0x4000;
pub(super) const MEM_RELEASE: u32 = 0x8000;
pub(super) const PAGE_READWRITE: u32 = 4;
pub(super) const INFINITE: u32 = u32::MAX;

/// `MEMORY_BASIC_INFORMATION`.
#[repr(C)]
pub(super) struct Region {
    pub(super) start: *mut c_void,
    pub(super) reservation: *mut c_void,
    pub(super) rest: [u64; 4],
}

/// `MEMORYSTATUSEX`.
#[repr(C)]
#[derive(Default)]
pub(super) struct MemoryStatus {
    pub(super) length: u32,
    pub(super) load: u32,
    pub(super) physical: u64,
    pub(super) physical_free: u64,
    pub(super) commit_limit: u64,
    pub(super) rest: [u64; 4],
}

/// `PROCESS_MEMORY_COUNTERS`.
#[repr(C)]
#[derive(Default)]
pub(super) struct MemoryCounters {
    pub(super) length: u32,
    pub(super) faults: u32,
    pub(super) peak_working_set: usize,
    pub(super) working_set: usize,
    pub(super) rest: [usize; 6],
}

#[link(name = "kernel32")]
unsafe extern "system" {
    pub(super) safe fn GetLastError() -> u32;
    pub(super) safe fn SetLastError(code: u32);
    pub(super) safe fn GetActiveProcessorCount(group: u16) -> u32;
    pub(super) safe fn GetCurrentProcess() -> Handle;
    pub(super) fn K32GetProcessMemoryInfo(of: Handle, to: &mut MemoryCounters, len: u32) -> c_int;
    pub(super) safe fn GetCurrentProcessId() -> u32;
    pub(super) safe fn GetCurrentThreadId() -> u32;
    pub(super) safe fn GetCurrentThreadStackLimits(low: &mut usize, high: &mut usize);
    pub(super) safe fn FlushProcessWriteBuffers();
    pub(super) safe fn GetStdHandle(which: u32) -> Handle;
    pub(super) safe fn GetEnvironmentStringsW() -> *mut u16;
    pub(super) safe fn OpenThread(access: u32, inherit: c_int, id: u32) -> Handle;
    pub(super) safe fn QueryPerformanceCounter(ticks: &mut i64) -> c_int;
    pub(super) safe fn QueryPerformanceFrequency(ticks: &mut i64) -> c_int;
    pub(super) fn GlobalMemoryStatusEx(status: &mut MemoryStatus) -> c_int;
    pub(super) fn FreeEnvironmentStringsW(block: *mut u16) -> c_int;
    pub(super) fn CloseHandle(handle: Handle) -> c_int;
    pub(super) fn WaitForSingleObject(handle: Handle, millis: u32) -> u32;
    pub(super) fn GetModuleHandleExW(flags: u32, place: *const u16, module: &mut Handle) -> c_int;
    pub(super) fn VirtualAlloc(at: *mut u8, size: usize, kind: u32, access: u32) -> *mut u8;
    pub(super) fn VirtualFree(at: *mut u8, size: usize, kind: u32) -> c_int;
    pub(super) fn VirtualQuery(at: *const u8, region: *mut Region, size: usize) -> usize;
    pub(super) fn FlsAlloc(destructor: extern "system" fn(*mut c_void)) -> u32;
    pub(super) fn FlsSetValue(index: u32, value: *const c_void) -> c_int;
    pub(super) fn WriteFile(
        file: Handle,
        bytes: *const u8,
        len: u32,
        written: &mut u32,
        overlapped: *mut c_void,
    ) -> c_int;
}

unsafe extern "C" {
    // It takes an `extern "system"` function, which on 64-bit Windows is the C convention, and
    // reads the low half of the result.
    pub(super) fn _beginthreadex(
        attributes: *const c_void,
        stack: u32,
        run: extern "C" fn(*mut c_void) -> *mut c_void,
        argument: *mut c_void,
        flags: u32,
        id: *mut u32,
    ) -> Handle;
}

#[link(name = "synchronization")]
unsafe extern "system" {
    pub(super) fn WaitOnAddress(word: *const u32, seen: &u32, size: usize, millis: u32) -> c_int;
    pub(super) safe fn WakeByAddressSingle(word: *const u32);
    pub(super) safe fn WakeByAddressAll(word: *const u32);
}

// The Windows SDK's import library may lack it. MinGW's has it, and `raw-dylib` there needs `dlltool`.
#[cfg_attr(target_env = "msvc", link(name = "ntdll", kind = "raw-dylib"))]
#[cfg_attr(not(target_env = "msvc"), link(name = "ntdll"))]
unsafe extern "system" {
    pub(super) safe fn RtlDllShutdownInProgress() -> u8;
}
