//! The device heap without its types and without cudarc, so that loom can run it.
//!
//! ```text
//! Store      one kind of memory: its lanes, Retry, and frees that wait for a fence
//! Lane       one stream's share: a ledger with its shelf, and a cache for each tier of sizes
//! Cache      Buffered's placement, over segments, mapped handles or another lane's blocks
//! Supply     what all lanes draw on: Limited over the driver
//! ```
//!
//! # Invariants
//!
//! 1. Work that is queued on a lane's stream may still touch the lane's free blocks. No other
//!    stream's work may. So that stream reuses them at once, and any other waits for it first.
//! 2. Dropping a buffer never calls the driver. A block that another stream has used waits in the
//!    store until some later call sees that work complete.
//! 3. A request waits for the GPU only after the card or the limit has refused to let it grow.
//!
//! # Progress
//!
//! Blocking. A warm request takes only its own lane's locks. Locks are taken in the order
//! `releasing`, `clearing` or `collecting`, a cache's or a buffer's users', a queue's `scope`, the
//! lists. The GPU is waited for under none of the locks that a request with room takes.

pub(crate) mod allocation;
pub(crate) mod backend;
mod cache;
pub(crate) mod capture;
mod census;
pub(crate) mod driver;
pub(crate) mod gpu;
pub(crate) mod lane;
mod lanes;
pub(crate) mod ledger;
mod miss;
mod pending;
pub(crate) mod queue;
mod reclaim;
mod shelf;
pub(crate) mod store;
pub(crate) mod supply;
mod uses;

use crate::sys::Locked;

/// Runs `copy` under `lock`, with room in `out` for `count` more items. A report must not allocate
/// under a lock: on a full host heap that could wait for a thread that needs the lock.
fn copy_out<T, Item>(
    lock: &Locked<T>,
    out: &mut Vec<Item>,
    count: impl Fn(&T) -> usize,
    copy: impl FnOnce(&T, &mut Vec<Item>),
) {
    loop {
        let value = lock.lock();
        let count = count(&value);
        if count <= out.capacity() - out.len() {
            return copy(&value, out);
        }
        drop(value);
        out.reserve(count);
    }
}
