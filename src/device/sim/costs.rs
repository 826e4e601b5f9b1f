//! What the driver's calls for memory took on an NVIDIA H200 with CUDA 13.0. Calls that are not
//! here were not measured, and count as free. The stand-in driver compiles this file too.

use std::time::Duration;

/// `cuMemAlloc`, when the card has no room.
pub(super) const FAILED_ALLOCATE: Duration = Duration::from_millis(121);
/// These five are for each handle, whatever its size.
pub(super) const CREATE: Duration = Duration::from_nanos(25_500);
pub(super) const MAP: Duration = Duration::from_nanos(4_500);
pub(super) const SET_ACCESS: Duration = Duration::from_micros(55);
pub(super) const UNMAP: Duration = Duration::from_micros(40);
pub(super) const RELEASE: Duration = Duration::from_micros(43);

/// `cuMemAlloc`: the line through 74 µs for 2 MiB and 257 µs for 1 GiB.
pub(super) fn allocate(size: usize) -> Duration {
    Duration::from_micros(74 + (size as u64 >> 20) * 183 / 1024)
}
