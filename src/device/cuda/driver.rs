//! The [`Driver`] for a real card.

use super::context::{self, Current, bound, check, code_of, relaxed};
use super::held::{HeldStream, raw_stream};
use super::mapping;
use crate::device::DeviceError;
use crate::device::engine::driver::{
    Code, Driver, Keeper, Memory, RawEvent, RawGraph, RawStream, Transfer,
};
use cudarc::driver::sys::{self, CUevent_flags, CUstreamCaptureMode, CUstreamCaptureStatus};
use cudarc::driver::{CudaContext, CudaStream};
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

static DEVICES_OPEN: AtomicUsize = AtomicUsize::new(0);

pub(crate) struct CudaDriver {
    pub(crate) context: Arc<CudaContext>,
    capacity: usize,
    page_size: Option<usize>,
    spare_events: Mutex<Vec<RawEvent>>,
}

fn handle<T>(number: usize) -> *mut T {
    ptr::with_exposed_provenance_mut(number)
}

impl CudaDriver {
    pub(crate) fn open(ordinal: usize, must_map: bool) -> Result<Self, DeviceError> {
        context::find_device(ordinal)?;
        // cudarc binds a context both when it retains it and when it lets it go.
        let _restore = Current::save()?;
        let context = CudaContext::new(ordinal).map_err(code_of)?;
        let device = context.cu_device();
        let mut capacity = 0;
        // SAFETY: the driver writes one size to a local.
        check(unsafe { sys::cuDeviceTotalMem_v2(&mut capacity, device) })?;
        let page_size = mapping::page_size(device)?;
        if must_map && page_size.is_none() {
            return Err(DeviceError::Unsupported(
                "the device cannot map virtual memory; turn MILLPOND_DEVICE_MAPPING off",
            ));
        }
        // ORDERING: Relaxed. No memory is reached through the count.
        DEVICES_OPEN.fetch_add(1, Relaxed);
        Ok(Self { context, capacity, page_size, spare_events: Mutex::default() })
    }

    pub(crate) fn owns(&self, stream: &CudaStream) -> bool {
        stream.context().cu_ctx() == self.context.cu_ctx()
    }

    pub(super) fn call(&self, call: impl FnOnce() -> sys::CUresult) -> Result<(), Code> {
        bound(&self.context, || check(call()))
    }

    pub(super) fn call_relaxed(&self, call: impl FnOnce() -> sys::CUresult) -> Result<(), Code> {
        relaxed(&self.context, || check(call()))
    }

    fn ask_if_capturing(&self, stream: RawStream, needs_context: bool) -> Result<bool, Code> {
        let none = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = none;
        // SAFETY: the stream is valid, and the driver writes one status to a local.
        let mut ask = || check(unsafe { sys::cuStreamIsCapturing(handle(stream.0), &mut status) });
        let answer = match if needs_context { Err(Code::INVALID_CONTEXT) } else { ask() } {
            Err(Code::INVALID_CONTEXT) => bound(&self.context, ask),
            answer => answer,
        };
        match answer {
            Err(Code::CAPTURE_IMPLICIT) => Ok(true),
            answer => answer.map(|()| status != none),
        }
    }

    fn spare_events(&self) -> MutexGuard<'_, Vec<RawEvent>> {
        self.spare_events.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take_event(&self) -> Result<RawEvent, Code> {
        if let Some(event) = self.spare_events().pop() {
            return Ok(event);
        }
        let (mut event, flags) = (ptr::null_mut(), CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        // SAFETY: the driver writes one handle to a local.
        self.call(|| unsafe { sys::cuEventCreate(&mut event, flags) })?;
        Ok(RawEvent(event.expose_provenance()))
    }
}

// A `RawStream` is valid because its queue holds its keeper. Events are never destroyed.
impl Driver for CudaDriver {
    fn capacity(&self) -> usize {
        self.capacity
    }

    fn free_bytes(&self) -> Result<usize, Code> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the driver writes two sizes to locals.
        self.call_relaxed(|| unsafe { sys::cuMemGetInfo_v2(&mut free, &mut total) })?;
        Ok(free)
    }

    fn allocate(&self, memory: Memory, size: usize) -> Result<usize, Code> {
        let (mut card, mut host) = (0, ptr::null_mut());
        // SAFETY: the driver writes one address to a local.
        self.call_relaxed(|| unsafe {
            match memory {
                Memory::Card => sys::cuMemAlloc_v2(&mut card, size),
                // Not write-combined, which would make the CPU's reads slow.
                Memory::Pinned => {
                    sys::cuMemHostAlloc(&mut host, size, sys::CU_MEMHOSTALLOC_PORTABLE)
                }
            }
        })?;
        Ok(if memory == Memory::Card { card as usize } else { host.expose_provenance() })
    }

    unsafe fn free(&self, memory: Memory, start: usize) -> Result<(), Code> {
        // SAFETY: the caller gives up an allocation of this kind that nothing uses.
        self.call_relaxed(|| unsafe {
            match memory {
                Memory::Card => sys::cuMemFree_v2(start as u64),
                Memory::Pinned => sys::cuMemFreeHost(handle(start)),
            }
        })
    }

    fn trim_own_pool(&self) {
        if self.context.has_async_alloc() {
            let _ = self.trim_pool();
        }
    }

    fn page_size(&self) -> Option<usize> {
        self.page_size
    }

    fn reserve(&self, size: usize) -> Result<usize, Code> {
        let (mut start, align) = (0, self.page_size.ok_or(Code::INVALID_VALUE)?);
        // SAFETY: the driver writes one address to a local.
        self.call_relaxed(|| unsafe { sys::cuMemAddressReserve(&mut start, size, align, 0, 0) })?;
        Ok(start as usize)
    }

    unsafe fn unreserve(&self, start: usize, size: usize) -> Result<(), Code> {
        // SAFETY: the caller gives up a whole, empty reservation.
        self.call_relaxed(|| unsafe { sys::cuMemAddressFree(start as u64, size) })
    }

    unsafe fn map(&self, start: usize, size: usize) -> Result<(), Code> {
        let page = self.page_size.ok_or(Code::INVALID_VALUE)?;
        // Finding out page by page would take the whole card from its other users for a while.
        if size > self.free_bytes()? {
            return Err(Code::OUT_OF_MEMORY);
        }
        let device = self.context.cu_device();
        // SAFETY: the caller's promise is the callee's.
        relaxed(&self.context, || unsafe { mapping::map(device, start, size, page) })
    }

    unsafe fn unmap(&self, start: usize, size: usize) -> Result<(), Code> {
        let page = self.page_size.ok_or(Code::INVALID_VALUE)?;
        // SAFETY: the caller's promise is the callee's.
        relaxed(&self.context, || unsafe { mapping::unmap(start, size, page) })
    }

    fn new_stream(&self) -> Result<(RawStream, Box<dyn Keeper>), Code> {
        let _restore = Current::save()?;
        let stream = self.context.new_stream().map_err(code_of)?;
        Ok((raw_stream(&stream), HeldStream::keeper(stream)))
    }

    fn default_stream(&self, stream: RawStream) -> Box<dyn Keeper> {
        HeldStream::keeper(match stream {
            RawStream::PER_THREAD => self.context.per_thread_stream(),
            _ => self.context.default_stream(),
        })
    }

    fn is_capturing(&self, stream: RawStream) -> Result<bool, Code> {
        // A default stream's handle means that of the current context.
        let is_default = stream == RawStream::LEGACY || stream == RawStream::PER_THREAD;
        self.ask_if_capturing(stream, is_default)
    }

    fn seems_capturing(&self, stream: RawStream) -> Result<bool, Code> {
        // With one device open, the current context is trusted to be ours or none.
        // ORDERING: Relaxed. A thread that bound another heap's context has seen it opened.
        match DEVICES_OPEN.load(Relaxed) {
            1 => self.ask_if_capturing(stream, false),
            _ => self.is_capturing(stream),
        }
    }

    fn record(&self, stream: RawStream) -> Result<RawEvent, Code> {
        let event = self.take_event()?;
        // SAFETY: both handles are valid.
        self.call(|| unsafe { sys::cuEventRecord(handle(event.0), handle(stream.0)) })
            .inspect_err(|_| self.recycle(event))?;
        Ok(event)
    }

    fn recycle(&self, event: RawEvent) {
        self.spare_events().push(event);
    }

    fn wait(&self, stream: RawStream, event: RawEvent) -> Result<(), Code> {
        // SAFETY: both handles are valid.
        self.call(|| unsafe { sys::cuStreamWaitEvent(handle(stream.0), handle(event.0), 0) })
    }

    fn is_complete(&self, event: RawEvent) -> Result<bool, Code> {
        // SAFETY: the handle is valid.
        match self.call_relaxed(|| unsafe { sys::cuEventQuery(handle(event.0)) }) {
            Err(Code::NOT_READY) => Ok(false),
            answer => answer.map(|()| true),
        }
    }

    fn synchronize(&self, event: RawEvent) -> Result<(), Code> {
        // SAFETY: the handle is valid.
        self.call_relaxed(|| unsafe { sys::cuEventSynchronize(handle(event.0)) })
    }

    fn drain(&self, stream: RawStream) -> Result<(), Code> {
        // SAFETY: the handle is valid.
        self.call_relaxed(|| unsafe { sys::cuStreamSynchronize(handle(stream.0)) })
    }

    unsafe fn transfer(&self, stream: RawStream, what: Transfer, size: usize) -> Result<(), Code> {
        let stream = handle(stream.0);
        // SAFETY: the stream is valid, and the caller keeps both sides valid for `size` bytes.
        self.call(|| unsafe {
            match what {
                Transfer::Zero { to } => sys::cuMemsetD8Async(to as u64, 0, size, stream),
                Transfer::Upload { host, to } => {
                    sys::cuMemcpyHtoDAsync_v2(to as u64, handle(host), size, stream)
                }
                Transfer::Download { from, host } => {
                    sys::cuMemcpyDtoHAsync_v2(handle(host), from as u64, size, stream)
                }
                Transfer::Copy { from, to } => {
                    sys::cuMemcpyDtoDAsync_v2(to as u64, from as u64, size, stream)
                }
            }
        })
    }

    fn begin_capture(&self, stream: RawStream) -> Result<(), Code> {
        // Other threads stay free to allocate and synchronise.
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is valid.
        self.call(|| unsafe { sys::cuStreamBeginCapture_v2(handle(stream.0), mode) })
    }

    fn end_capture(&self, stream: RawStream) -> Result<RawGraph, Code> {
        let (mut template, mut graph) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the stream is valid, and the driver writes one handle to a local.
        self.call(|| unsafe { sys::cuStreamEndCapture(handle(stream.0), &mut template) })?;
        // SAFETY: the template is ours, and an instance does not depend on it.
        self.call_relaxed(|| unsafe {
            let result = sys::cuGraphInstantiateWithFlags(&mut graph, template, 0);
            sys::cuGraphDestroy(template);
            result
        })?;
        Ok(RawGraph(graph.expose_provenance()))
    }

    unsafe fn launch(&self, graph: RawGraph, stream: RawStream) -> Result<(), Code> {
        // SAFETY: the stream is valid, and the caller vouches for the graph and its memory.
        self.call(|| unsafe { sys::cuGraphLaunch(handle(graph.0), handle(stream.0)) })
    }

    unsafe fn destroy(&self, graph: RawGraph) {
        // SAFETY: the caller gives the graph up. The driver lets queued launches finish.
        let _ = self.call_relaxed(|| unsafe { sys::cuGraphExecDestroy(handle(graph.0)) });
    }
}
