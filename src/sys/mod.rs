//! Every call into the operating system, and the primitives that loom replaces.
//!
//! Nothing here calls the global allocator, unwinds or leaves `errno` changed.

#[path = "linux/mod.rs"]
mod os;
mod stderr;
pub(crate) mod sync;
mod table;

pub(crate) use os::files::{File, for_each_env};
pub(crate) use os::memory;
pub(crate) use os::process::{
    at_fork, is_privileged, keep_library_loaded, now, physical_memory, process_id, run_at_load,
};
pub(crate) use os::threads::{
    ExitHook, Stack, current_thread, has_other_threads, kernel_thread_id, spawn, thread_is_gone,
};
pub(crate) use stderr::print_error;
pub(crate) use table::{Table, Zeroable};

/// Addresses that the OS hands out fit in this many bits.
pub(crate) const ADDRESS_BITS: u32 = 48;
