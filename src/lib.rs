//! A global allocator and a GPU heap with a memory budget.

#![deny(missing_docs)]

#[cfg(feature = "cuda")]
pub mod device;
#[allow(dead_code, unused_imports)]
pub mod layer;
#[allow(dead_code)]
mod records;
#[allow(dead_code, unused_imports)]
mod settings;
pub mod source;
mod stats;
#[allow(dead_code, unused_imports, unused_macros)]
mod sys;

#[cfg(feature = "cuda")]
pub use device::DeviceHeap;
pub use layer::PressureGuard;
pub use source::AllocError;
pub use stats::{Pressure, Stats};
