//! The CUDA driver, through cudarc's bindings.

mod context;
mod driver;
mod foreign;
mod kept;
mod load;
mod mapping;
mod optional;
mod pool;

pub(crate) use context::{bound, find_device, is_own_call};
pub(crate) use driver::{CudaDriver, LEGACY_FENCES};
pub(crate) use foreign::{current_context, every_stream_of, primary_of, private_twin};
pub(crate) use kept::{KeptStream, raw_stream};
pub use pool::{DriverPool, DriverPoolStats};
