//! Windows, with either toolchain.

mod api;
pub(crate) mod files;
pub(crate) mod memory;
pub(crate) mod process;
pub(crate) mod threads;

pub(crate) const HAS_PAGES: bool = true;

/// Runs `calls` and puts the last error back: a drop may sit between a failed call and its check.
pub(super) fn keeping_error<R>(calls: impl FnOnce() -> R) -> R {
    let before = api::GetLastError();
    let result = calls();
    api::SetLastError(before);
    result
}
