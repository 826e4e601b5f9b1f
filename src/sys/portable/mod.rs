//! Every other system, and Miri, on what std and the C library offer without allocating.
//!
//! The host heap passes through to the system allocator here, so only the layers' records and
//! waits need anything from this module.

pub(crate) mod files;
pub(crate) mod memory;
pub(crate) mod process;
mod start;
pub(crate) mod threads;

pub(crate) const HAS_PAGES: bool = false;

/// Bare WebAssembly, where std's clock and sleep panic.
const IS_BARE: bool = cfg!(all(target_family = "wasm", target_os = "unknown"));
