//! The CUDA driver, through cudarc's bindings.

mod context;
mod driver;
mod held;
mod load;
mod mapping;
mod pool;

pub(crate) use context::find_device;
pub(crate) use driver::CudaDriver;
pub(crate) use held::{HeldStream, raw_stream};
pub use pool::{DriverPool, DriverPoolStats};
