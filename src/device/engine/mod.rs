//! The device heap without its types and without cudarc, so that loom can run it.
//!
//! ```text
//! Arena      one kind of memory: Retry, the ledger and its shelf, frees that wait for a fence
//! Lane       one stream's cache: Pool over Buffered for small blocks, Buffered for large ones
//! Gate       lets a lane's memory leave only after the stream's queued work
//! Limited    counts and caps what all lanes hold
//! Backend    the driver, as a Source
//! ```
//!
//! # Invariants
//!
//! 1. Work that is queued on a lane's stream may still touch the lane's free blocks. No other
//!    stream's work may. So that stream reuses them at once, and any other waits for it first.
//! 2. Dropping a buffer never calls the driver. A block that another stream has used waits in the
//!    arena until some later call sees that work complete.
//!
//! # Progress
//!
//! Blocking. Locks are taken in the order `clearing` or `collecting`, a layer's own or a buffer's users', a queue's
//! `scope`, the lists. The GPU is waited for under none of the locks that a warm request takes.

pub(crate) mod allocation;
pub(crate) mod arena;
pub(crate) mod backend;
pub(crate) mod capture;
pub(crate) mod driver;
mod gate;
pub(crate) mod gpu;
pub(crate) mod lane;
mod lanes;
pub(crate) mod ledger;
mod pending;
pub(crate) mod queue;
mod shelf;
mod uses;
