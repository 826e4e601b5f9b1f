//! Streams and contexts that the heap does not keep, on which cudarc may yet use its buffers.

use super::CudaDriver;
use super::context::{Current, check, code_of};
use crate::device::engine::driver::{Code, RawStream};
use crate::device::engine::gpu::Gpu;
use crate::device::engine::queue::Queue;
use cudarc::driver::sys::{self, CUcontext};
use cudarc::driver::{CudaContext, CudaStream};
use std::collections::BTreeMap;
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError};

/// Another wrapper of the same stream, whose `CudaContext` nobody else has.
///
/// cudarc skips a wait, and reports nothing, if its context object has an error parked from some
/// earlier drop. No other code can park one here. Each handle has one twin, which is never freed.
pub(crate) fn private_twin(stream: &CudaStream) -> Result<&'static CudaStream, Code> {
    static TWINS: Mutex<BTreeMap<(usize, usize), &CudaStream>> = Mutex::new(BTreeMap::new());
    let (context, mut twins) =
        (stream.context(), TWINS.lock().unwrap_or_else(PoisonError::into_inner));
    let key = (context.cu_ctx().addr(), stream.cu_stream().addr());
    if let Some(twin) = twins.get(&key) {
        // Only an earlier wait through this twin can have parked an error.
        return twin.context().check_err().map(|()| *twin).map_err(code_of);
    }
    let _restore = Current::save()?;
    // SAFETY: both handles are valid now, and the twin is used only beside a borrow of a stream
    // that has the same two. Neither wrapper is ever dropped, so neither destroys its handle.
    let twin = unsafe {
        CudaContext::from_raw_context(context.ordinal(), context.cu_device(), context.cu_ctx())
            .map_err(code_of)?
            .wrap_borrowed_stream(stream.cu_stream())
    };
    let twin = &**Box::leak(Box::new(twin));
    twins.insert(key, twin);
    Ok(twin)
}

/// The calling thread's context, or null.
pub(crate) fn current_context() -> Result<CUcontext, Code> {
    let mut context = ptr::null_mut();
    // SAFETY: the driver writes one handle to a local.
    check(unsafe { sys::cuCtxGetCurrent(&mut context) }).map(|()| context)
}

/// The device whose primary context `context` is, if it is one. `context` is valid or null.
pub(crate) fn primary_of(context: CUcontext) -> Result<Option<usize>, Code> {
    let _restore = Current::save()?;
    let (mut device, mut flags, mut is_active, mut primary) = (0, 0, 0, ptr::null_mut());
    // SAFETY: the driver writes only to locals, and the retain is undone at once.
    unsafe {
        check(sys::cuCtxSetCurrent(context))?;
        check(sys::cuCtxGetDevice(&mut device))?;
        // To retain one that is not in use would create it.
        check(sys::cuDevicePrimaryCtxGetState(device, &mut flags, &mut is_active))?;
        if is_active != 0 {
            check(sys::cuDevicePrimaryCtxRetain(&mut primary, device))?;
            check(sys::cuDevicePrimaryCtxRelease_v2(device))?;
        }
    }
    Ok(usize::try_from(device).ok().filter(|_| primary == context))
}

/// All the streams of `context` as one queue, if it is a primary context. It is then kept for good.
pub(crate) fn every_stream_of(context: CUcontext) -> Result<Option<Arc<Queue>>, Code> {
    static QUEUES: Mutex<BTreeMap<usize, Arc<Queue>>> = Mutex::new(BTreeMap::new());
    let mut queues = QUEUES.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(queue) = queues.get(&context.addr()) {
        return Ok(Some(Arc::clone(queue)));
    }
    let Some(ordinal) = primary_of(context)? else { return Ok(None) };
    let driver = CudaDriver::open(ordinal).map_err(|_| Code::INVALID_CONTEXT)?;
    let gpu = Box::leak(Box::new(Gpu::new(Box::leak(Box::new(driver)))));
    let queue = Arc::new(Queue::new(gpu, RawStream::EVERY, None, None));
    queues.insert(context.addr(), Arc::clone(&queue));
    Ok(Some(queue))
}
