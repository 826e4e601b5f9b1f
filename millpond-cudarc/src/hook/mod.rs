//! The driver's functions for memory, served from the device heap.
//!
//! ```text
//! driver     the real functions
//! state      whether the hook serves yet
//! holder     the name for a thread's blocks
//! refusal    the report of a failure
//! graphs     the blocks that graphs may still use
//! devices    a context's heap
//! clients    a stream's cache and its live blocks
//! memory     allocate and free
//! streams    their creation, capture and end
//! entry      the exported functions, which cudarc finds under `dynamic-linking`
//! shim       a library that lists them, which cudarc finds under `dynamic-loading`
//! install    the proof that it does
//! ```
//!
//! # Progress
//!
//! Blocking. A warm pair takes only locks of its own stream. No lock that a free needs is held
//! across a driver call or a wait for host memory: a pressure listener, or the driver's thread that
//! ends a graph, may be the one that frees.

mod clients;
mod devices;
mod driver;
mod entry;
mod graphs;
mod holder;
mod install;
mod memory;
mod refusal;
mod shim;
mod state;
mod streams;

pub(crate) use graphs::disable_tracking as disable_graph_tracking;
pub(crate) use holder::Scope as HolderScope;
pub(crate) use install::install;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// No change under these locks has a second step that a panic could skip.
#[inline]
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
