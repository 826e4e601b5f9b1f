//! A global allocator and a GPU heap with a memory budget.

#![deny(missing_docs)]

#[cfg(feature = "cuda")]
pub mod device;
mod host;
pub mod layer;
mod records;
#[allow(dead_code, unused_imports)]
mod settings;
pub mod source;
mod stats;
mod sys;
pub mod testing;

#[cfg(feature = "cuda")]
pub use device::DeviceHeap;
pub use host::HostHeap;
pub use layer::PressureGuard;
pub use source::AllocError;
pub use stats::{Pressure, Stats};
