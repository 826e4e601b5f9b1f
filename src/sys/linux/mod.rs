//! Linux, with glibc or musl.

pub(crate) mod files;
pub(crate) mod memory;
pub(crate) mod process;
pub(crate) mod threads;

fn errno() -> i32 {
    // SAFETY: the location is valid for as long as this thread runs.
    unsafe { *libc::__errno_location() }
}

/// Runs `calls` and puts `errno` back: a drop may sit between a failed call and its error check.
fn keeping_errno<R>(calls: impl FnOnce() -> R) -> R {
    let before = errno();
    let result = calls();
    // SAFETY: the location is valid for as long as this thread runs.
    unsafe { *libc::__errno_location() = before };
    result
}
