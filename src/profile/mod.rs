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

pub(crate) mod output;
mod pprof;
pub(crate) mod samples;
pub(crate) mod scratch;
mod snapshot;
mod stacks;
pub(crate) mod strata;
mod symbols;
mod walk;

pub use snapshot::{Site, Snapshot};

use std::io;

pub(crate) const DEFAULT_INTERVAL: u32 = 512 << 10;

/// Forgets earlier samples, and samples the host heap from now on, once in 512 KiB on average.
pub fn start() {
    start_with_interval(DEFAULT_INTERVAL as usize);
}

/// Like [`start`], with one sample in `bytes`, from 1 to 4 GiB. With 1, every block is recorded.
pub fn start_with_interval(bytes: usize) {
    crate::host::process::start();
    samples::start(u32::try_from(bytes).unwrap_or(u32::MAX).max(1));
}

/// Takes no more samples. Those taken stay until their blocks are freed.
pub fn stop() {
    crate::host::process::start();
    samples::stop();
}

/// Whether samples are being taken.
pub fn is_on() -> bool {
    crate::host::process::start();
    samples::current_run().is_some()
}

/// The profile as it is now. Names are looked up only when it is read.
///
/// Fails if sampling was never started, or the OS has no memory for a copy.
pub fn snapshot() -> io::Result<Snapshot> {
    crate::host::process::start();
    scratch::with(Snapshot::take)
}
