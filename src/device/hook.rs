//! What the crate `millpond-cudarc` needs to serve the driver's allocation calls from the heap.
//! It is no part of the public API, and changes with that crate.

use super::cuda::{find_device, primary_of};
use super::engine::allocation::Allocation;
use super::engine::driver::{Code, RawStream};
use super::engine::lane::Lane;
use super::engine::ledger::Holder;
use super::engine::queue::Capturer;
use super::heap::PREFERS_MAPPING;
use super::shortage::explain;
use super::{DeviceError, DeviceHeap};
use cudarc::driver::sys::{CUcontext, CUstream};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// Whether the heap itself is making the present driver call.
pub fn is_own_call() -> bool {
    super::cuda::is_own_call()
}

/// Loads and starts the driver, and checks that it has a device. Creates no context.
pub fn find_any_device() -> Result<(), DeviceError> {
    find_device(0)
}

/// Makes heaps that open from now on map their memory, if they can and the user has not chosen.
pub fn prefer_mapping() {
    PREFERS_MAPPING.store(true, Relaxed);
}

/// The heap of `context`, if that is a primary context.
///
/// # Safety
///
/// The context is valid.
pub unsafe fn heap_of(context: CUcontext) -> Result<Option<&'static DeviceHeap>, DeviceError> {
    primary_of(context)?.map(DeviceHeap::for_device).transpose()
}

/// Whether `address` lies in memory of the heap, in use or not.
pub fn covers(heap: &DeviceHeap, address: u64) -> bool {
    heap.card.supply().covers(address as usize)
}

/// Whether this process is a forked child, in which no lock may be taken.
#[inline]
pub fn is_forked(heap: &DeviceHeap) -> bool {
    heap.card.gpu.is_forked()
}

/// The `CUresult` to return for `error`.
pub fn code_of(error: &DeviceError) -> u32 {
    match *error {
        DeviceError::OutOfMemory(_) => Code::OUT_OF_MEMORY.0,
        DeviceError::Sticky { code } | DeviceError::Driver { code } => code,
        DeviceError::Forked => Code::NOT_INITIALIZED.0,
        DeviceError::Capturing => Code::CAPTURE_UNSUPPORTED.0,
        _ => Code::NOT_SUPPORTED.0,
    }
}

/// What reports call the holder of a block.
#[derive(Clone)]
pub struct Name(Holder);

impl Name {
    /// A holder called `name`.
    pub fn new(name: Arc<str>) -> Self {
        Self(Holder::Tag(name))
    }
}

/// Memory of the heap. Dropping it frees it in the order of the stream that allocated it.
pub struct Block(Allocation);

impl Block {
    /// The device address.
    #[inline]
    pub fn address(&self) -> u64 {
        self.0.start() as u64
    }

    /// Like dropping it, and its reuse follows the work that is now on these streams too.
    #[inline]
    pub fn free_after<'a>(self, streams: impl IntoIterator<Item = &'a Cache>) {
        self.0.free_after(streams.into_iter().filter_map(|stream| stream.0.queue.as_ref()));
    }
}

/// The heap's side of a stream that it does not own.
pub struct Cache(Arc<Lane>);

impl Cache {
    /// For the legacy stream.
    pub fn of_legacy_stream(heap: &DeviceHeap) -> Result<Self, DeviceError> {
        Ok(Self(heap.card.default_lane(RawStream::LEGACY)?))
    }

    /// For the calling thread's default stream. Only that thread may allocate from it.
    pub fn of_own_stream(heap: &DeviceHeap) -> Result<Self, DeviceError> {
        Ok(Self(heap.card.default_lane(RawStream::PER_THREAD)?))
    }

    /// # Safety
    ///
    /// `stream` was created in the heap's context, and is valid until [`close`](Self::close).
    pub unsafe fn of_stream(heap: &DeviceHeap, stream: CUstream) -> Self {
        Self(heap.card.add_borrowed_lane(RawStream(stream.expose_provenance())))
    }

    /// For memory that any stream may use at once, and that is freed only when none still does.
    pub fn of_no_stream(heap: &DeviceHeap) -> Self {
        Self(heap.card.add_streamless_lane())
    }

    /// Call before the stream is destroyed.
    pub fn close(&self) {
        self.0.queue.as_ref().inspect(|queue| queue.close());
    }

    /// Whether anybody is capturing the stream.
    #[inline]
    pub fn is_captured(&self) -> Result<bool, DeviceError> {
        let capturer = self.0.queue.as_ref().map(|queue| queue.capturer()).transpose()?;
        Ok(capturer.is_some_and(|capturer| capturer != Capturer::Nobody))
    }

    /// `size` is not zero, and nobody is capturing the stream.
    #[inline]
    pub fn allocate(&self, size: usize, name: &Name) -> Result<Block, DeviceError> {
        let store = self.0.store;
        store.gpu.health()?;
        let allocation = store.allocate_from(&self.0, size, &name.0);
        allocation.map(Block).map_err(|refusal| explain(store, size, refusal))
    }
}

/// Frees `block` once the graph that `stream` is being captured into can no longer run.
///
/// # Safety
///
/// `stream` is valid, and belongs to the context of `heap`.
pub unsafe fn free_after_graph(heap: &DeviceHeap, stream: CUstream, block: Block) {
    let stream = RawStream(stream.expose_provenance());
    heap.card.gpu.driver.attach_to_capture(stream, Box::new(block));
}
