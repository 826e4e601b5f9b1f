//! The CUDA driver, through cudarc's bindings.

mod context;
mod driver;
mod load;
mod mapping;
mod pool;

pub(crate) use driver::{CudaDriver, raw_stream};
pub use pool::{DriverPool, DriverPoolStats};
