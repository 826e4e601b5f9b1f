//! A global allocator and a GPU heap with a memory budget.

#![deny(missing_docs)]

#[cfg(feature = "cuda")]
pub mod device;
mod host;
pub mod layer;
mod observe;
#[cfg(feature = "profile")]
pub mod profile;
mod records;
mod settings;
pub mod source;
mod stats;
mod sys;
pub mod testing;

#[cfg(feature = "cuda")]
pub use device::DeviceHeap;
pub use host::{HostHeap, HostReport};
pub use layer::PressureGuard;
pub use observe::{metrics, picture, write_picture};
pub use source::AllocError;
pub use stats::{Pressure, Stats};
