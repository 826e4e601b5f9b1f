//! cudarc's traits for the heap's buffers, which its copies and cuBLAS calls take.

use super::cuda::raw_stream;
use super::engine::allocation::Allocation;
use super::engine::arena::Arena;
use super::engine::driver::{Access, Code, Driver, RawStream};
use super::heap::cuda_driver;
use super::stream::cuda_stream;
use super::{DeviceBuffer, DeviceView, DeviceViewMut, KernelArg, PinnedBuffer};
use cudarc::driver::sys::{CUdeviceptr, CUresult};
use cudarc::driver::{
    CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, DeviceSlice, DriverError, HostSlice,
    SyncOnDrop,
};
use std::slice;
use std::sync::Arc;

/// Orders the work that cudarc is about to queue on `stream`.
///
/// The traits cannot fail. So on `None` the error is parked in the stream's context, where cudarc
/// finds it, and the caller hands out no memory: the work fails rather than race.
fn prepare<'a>(
    allocation: &Allocation,
    card: &'static Arena,
    stream: &'a CudaStream,
    access: Access,
) -> Option<SyncOnDrop<'a>> {
    let order = || {
        let driver = cuda_driver(card).ok_or(Code::INVALID_CONTEXT)?;
        card.gpu.health()?;
        let raw = driver.owns(stream).then(|| raw_stream(stream));
        let home = allocation.lane().and_then(|lane| lane.queue.as_ref());
        if let Some(home) = home.filter(|home| Some(home.raw) == raw && home.is_here()) {
            return allocation.use_on(home, access).map(|()| SyncOnDrop::Sync(None));
        }
        let lane = match raw {
            Some(raw @ (RawStream::LEGACY | RawStream::PER_THREAD)) => {
                Some(card.default_lane(raw)?)
            }
            raw => raw.and_then(|raw| card.find_lane(raw)),
        };
        match lane.as_ref().and_then(|lane| lane.queue.as_ref()) {
            Some(queue) => allocation.use_on(queue, access).map(|()| SyncOnDrop::Sync(None)),
            // The stream may be gone by the time a fence is needed, so the host waits instead.
            None => {
                allocation.settle(access)?;
                // A capture runs nothing to wait for, and waiting would break it.
                let is_captured = raw.map_or(Ok(false), |raw| driver.is_capturing(raw))?;
                Ok(SyncOnDrop::Sync((!is_captured).then_some(stream)))
            }
        }
    };
    let park = |code| {
        let error = match code {
            Code::CAPTURING => CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
            Code::INVALID_CONTEXT => CUresult::CUDA_ERROR_INVALID_CONTEXT,
            // The driver repeats these by itself.
            Code::FORKED => return,
            code if code.is_sticky() => return,
            _ => CUresult::CUDA_ERROR_ILLEGAL_STATE,
        };
        stream.context().record_err::<()>(Err(DriverError(error)));
    };
    order().map_err(park).ok()
}

impl<T> DeviceView<'_, T> {
    fn pointer<'a>(self, stream: &'a CudaStream, access: Access) -> (CUdeviceptr, SyncOnDrop<'a>) {
        match prepare(&self.buffer.allocation, self.buffer.lane().arena, stream, access) {
            Some(guard) => (self.span().start as CUdeviceptr, guard),
            None => (0, SyncOnDrop::Sync(None)),
        }
    }
}

/// # Panics
///
/// `stream` panics on a simulated device, which has no cudarc stream.
impl<T> DeviceSlice<T> for DeviceBuffer<T> {
    fn len(&self) -> usize {
        self.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        let stream = self.lane().queue.as_deref().and_then(cuda_stream);
        stream.expect("a simulated device's buffers cannot be given to cudarc")
    }
}

impl<T> DeviceSlice<T> for DeviceView<'_, T> {
    fn len(&self) -> usize {
        self.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.buffer.stream()
    }
}

impl<T> DeviceSlice<T> for DeviceViewMut<'_, T> {
    fn len(&self) -> usize {
        self.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.0.buffer.stream()
    }
}

impl<T> DevicePtr<T> for DeviceBuffer<T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        DeviceView::from(self).pointer(stream, Access::Read)
    }
}

impl<T> DevicePtr<T> for DeviceView<'_, T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.pointer(stream, Access::Read)
    }
}

impl<T> DevicePtr<T> for DeviceViewMut<'_, T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.0.pointer(stream, Access::Read)
    }
}

impl<T> DevicePtrMut<T> for DeviceBuffer<T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        DeviceView::from(&*self).pointer(stream, Access::Write)
    }
}

impl<T> DevicePtrMut<T> for DeviceViewMut<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.0.pointer(stream, Access::Write)
    }
}

impl<T> HostSlice<T> for PinnedBuffer<T> {
    fn len(&self) -> usize {
        self.len()
    }

    unsafe fn stream_synced_slice<'a>(&'a self, on: &'a CudaStream) -> (&'a [T], SyncOnDrop<'a>) {
        match prepare(&self.allocation, self.card, on, Access::Read) {
            // SAFETY: the elements are initialised, and the caller uses them only on the stream.
            Some(guard) => (unsafe { slice::from_raw_parts(self.start(), self.len()) }, guard),
            None => (&[], SyncOnDrop::Sync(None)),
        }
    }

    unsafe fn stream_synced_mut_slice<'a>(
        &'a mut self,
        on: &'a CudaStream,
    ) -> (&'a mut [T], SyncOnDrop<'a>) {
        match prepare(&self.allocation, self.card, on, Access::Write) {
            // SAFETY: as above, and this is the only borrow.
            Some(guard) => (unsafe { slice::from_raw_parts_mut(self.start(), self.len()) }, guard),
            None => (&mut [], SyncOnDrop::Sync(None)),
        }
    }
}

// SAFETY: it is one 64-bit device pointer, as a kernel expects.
unsafe impl DeviceRepr for KernelArg<'_> {}
