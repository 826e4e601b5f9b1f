//! Sampled heap profiles (feature `profile`), cheap enough to leave on in production.
//!
//! `MILLPOND_PROFILE=prefix` needs no code. In code:
//!
//! ```
//! use millpond::profile;
//!
//! #[global_allocator]
//! static HEAP: millpond::HostHeap = millpond::HostHeap;
//!
//! # fn main() -> std::io::Result<()> {
//! profile::start();
//! let before = profile::snapshot()?;
//! let leak = std::hint::black_box(vec![1u8; 8 << 20]);
//! let growth = profile::snapshot()?.since(&before);
//!
//! assert_eq!(growth.top(1)[0].bytes, 8 << 20);
//! let mut pprof = Vec::new();
//! growth.write_pprof(&mut pprof)?;
//! # Ok(()) }
//! ```

pub(crate) mod name;
pub(crate) mod paths;
mod pprof;
mod sites;
mod snapshot;
mod stacks;
mod symbols;

pub use sites::Site;
pub use snapshot::Snapshot;

use crate::accounts::samples::{self, DEFAULT_INTERVAL};
use crate::host;
use std::io;

/// The name of the stacks that found no room.
const NO_STACK: &str = "(stack not recorded)";

/// Forgets earlier samples, and samples the host heap from now on, once in 512 KiB on average.
pub fn start() {
    start_with_interval(DEFAULT_INTERVAL as usize);
}

/// Like [`start`], with one sample in `bytes`, from 1 to 4 GiB. With 1, every block is recorded.
pub fn start_with_interval(bytes: usize) {
    host::start();
    host::hooks::sampled::start(u32::try_from(bytes).unwrap_or(u32::MAX).max(1));
}

/// Takes no more samples. Those taken stay until their blocks are freed.
pub fn stop() {
    host::start();
    samples::stop();
}

/// Whether samples are being taken.
pub fn is_on() -> bool {
    host::start();
    samples::current_run().is_some()
}

/// The profile as it is now. Names are looked up only when it is read.
///
/// Fails if sampling was never started, or the OS has no memory for a copy.
pub fn snapshot() -> io::Result<Snapshot> {
    host::start();
    Snapshot::take(usize::MAX)
}
