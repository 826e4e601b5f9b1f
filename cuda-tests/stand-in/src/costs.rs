//! Prices of the calls for memory, as an NVIDIA H200 with CUDA 13.0 charged them.

use std::time::Duration;

pub(crate) const FAILED_ALLOCATE: Duration = micros(121_000.0);

// For each handle, of any size.
pub(crate) const CREATE: Duration = micros(25.5);
pub(crate) const MAP: Duration = micros(4.5);
pub(crate) const SET_ACCESS: Duration = micros(55.0);
pub(crate) const UNMAP: Duration = micros(40.0);
pub(crate) const RELEASE: Duration = micros(43.0);

/// 74 µs for the smallest, and 257 µs for a gibibyte.
pub(crate) fn allocate(size: usize) -> Duration {
    micros(74.0 + 183.0 * size as f64 / f64::from(1 << 30))
}

const fn micros(count: f64) -> Duration {
    Duration::from_nanos((count * 1e3) as u64)
}
