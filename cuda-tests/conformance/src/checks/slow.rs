//! A kernel that keeps a stream busy, so that the host's next calls overtake the work behind it.

use super::{context, cuda};
use anyhow::Result;
use cudarc::driver::{CudaEvent, CudaFunction, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use millpond::DeviceHeap;
use millpond::device::Stream;

pub const MILLISECONDS: u64 = 300;

pub struct SlowKernel(CudaFunction);

impl SlowKernel {
    /// Runs it once, since the driver may wait for the device when it first loads a kernel.
    pub fn load(gpu: &DeviceHeap) -> Result<Self> {
        let module = context(gpu).load_module(Ptx::from_src(include_str!("spin.ptx")))?;
        let kernel = Self(module.load_function("spin")?);
        kernel.launch_for(&gpu.default_stream(), 0)?.synchronize()?;
        Ok(kernel)
    }

    /// Returns an event that marks the kernel's end.
    pub fn launch(&self, stream: &Stream) -> Result<CudaEvent> {
        self.launch_for(stream, MILLISECONDS * 1_000_000)
    }

    fn launch_for(&self, stream: &Stream, nanoseconds: u64) -> Result<CudaEvent> {
        let config =
            LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };
        // SAFETY: the argument is the kernel's, and it touches no memory.
        unsafe { cuda(stream).launch_builder(&self.0).arg(&nanoseconds).launch(config) }?;
        Ok(cuda(stream).record_event(None)?)
    }
}
