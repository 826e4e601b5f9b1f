//! What the crate `millpond-cudarc` needs to serve the driver's allocation calls from the heap.
//! It is no part of the public API, and changes with that crate.

use super::charging::serve_charged;
use super::cuda::{bound, find_device, primary_of};
use super::engine::allocation::Allocation;
use super::engine::driver::{Code, RawStream};
use super::engine::lane::Lane;
use super::engine::ledger::Holder;
use super::engine::queue::Queue;
use super::engine::request::LaneRequest;
use super::engine::store::Store;
use super::heap::PREFERS_MAPPING;
use super::host_limit::exempt;
use super::{DeviceError, DeviceHeap};
use crate::accounts::budgets::current;
use cudarc::driver::sys::{CUcontext, CUmemoryPool, CUstream};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub use super::cuda::{OpenCapture, between_fences};

/// Whether the heap itself is making the present driver call.
pub fn is_own_call() -> bool {
    super::cuda::is_own_call()
}

/// Loads and starts the driver, and checks that it has a device. Creates no context.
pub fn find_any_device() -> Result<(), DeviceError> {
    find_device(0)
}

/// Makes heaps map their memory, if they can and the user has not chosen. Call it before `main`.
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

/// Runs `calls` with the context of `heap` current, and then restores the thread's own.
pub fn in_context<T>(heap: &DeviceHeap, calls: impl FnOnce() -> T) -> Result<T, DeviceError> {
    let context = heap.context().ok_or(DeviceError::ForeignContext)?;
    Ok(bound(context, || Ok(calls()))?)
}

/// Call before a capture begins on the device of `heap`, and keep the result until it ends.
pub fn announce_capture(heap: &DeviceHeap) -> Option<OpenCapture> {
    heap.context().map(|context| OpenCapture::announce(context))
}

/// What the device limits of this thread's budget and its ancestors leave, and the lowest of them.
pub fn room_and_limit_of_budget(heap: &DeviceHeap) -> (usize, usize) {
    heap.card.shared.balances.room_and_limit(current::id())
}

/// Call after a free, at a time when the driver may be called.
#[inline]
pub fn after_free(heap: &DeviceHeap) {
    heap.card.free_headroom_if_due();
}

/// Whether `pool` is the one that the driver would serve the device of `heap` from.
pub fn replaces_pool(heap: &DeviceHeap, pool: CUmemoryPool) -> bool {
    heap.driver_pool().is_some_and(|own| own.0.pool() == Ok(pool))
}

/// Gives back idle memory of the card that needs no wait, down to about `kept` bytes held.
pub fn trim_to(heap: &DeviceHeap, kept: usize) {
    heap.card.trim_without_waiting(kept);
}

/// Runs `work`, whose few host allocations must not wait at the host heap's limit.
pub fn past_limit<T>(work: impl FnOnce() -> T) -> T {
    exempt(work)
}

/// Keeps `dlclose` from unloading the library that this code is in, if it is in one.
#[cfg(target_os = "linux")]
pub fn keep_library_loaded() {
    crate::sys::keep_library_loaded();
}

/// Whether the user wants to read why a request was refused.
pub fn reports_refusals() -> bool {
    crate::settings::get().refusal_report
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

    /// Like `new`, with no reference count for threads to share.
    pub const fn fixed(name: &'static str) -> Self {
        Self(Holder::Label(name))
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

    /// Makes its reuse follow the work that is on the stream of `cache` when it is dropped.
    #[inline]
    pub fn note_use_on(&self, cache: &Cache) {
        let is_home = self.0.lane().is_some_and(|lane| Arc::ptr_eq(lane, &cache.lane));
        if let Some(queue) = cache.lane.queue.as_ref().filter(|_| !is_home) {
            self.0.note_read_on(queue);
        }
    }

    /// Makes its reuse follow the work that is now on a stream of `heap` that cannot be fenced. That
    /// takes a fence of the whole device, and so a trim or a shortage outside any capture.
    pub fn note_unfenced_use(&self, heap: &DeviceHeap) {
        self.0.note_read_on(&exempt(|| Arc::new(Queue::unfenced(heap.card.gpu))));
    }

    /// Gives it another holder.
    pub fn rename(&self, name: &Name) {
        self.0.set_holder(name.0.clone());
    }
}

/// The heap's side of a stream that it does not own.
pub struct Cache {
    store: &'static Store,
    lane: Arc<Lane>,
}

impl Cache {
    /// For the legacy stream.
    pub fn of_legacy_stream(heap: &DeviceHeap) -> Result<Self, DeviceError> {
        Ok(Self { store: heap.card, lane: heap.card.default_lane(RawStream::LEGACY)? })
    }

    /// For the calling thread's default stream. Only that thread may allocate from it.
    pub fn of_own_stream(heap: &DeviceHeap) -> Result<Self, DeviceError> {
        Ok(Self { store: heap.card, lane: heap.card.default_lane(RawStream::PER_THREAD)? })
    }

    /// # Safety
    ///
    /// `stream` was created in the heap's context, and is valid until [`close`](Self::close).
    pub unsafe fn of_stream(heap: &DeviceHeap, stream: CUstream) -> Self {
        Self { store: heap.card, lane: heap.card.add_borrowed_lane(raw(stream)) }
    }

    /// For memory that any stream may use at once, and that is freed only when none still does.
    pub fn of_no_stream(heap: &DeviceHeap) -> Self {
        Self { store: heap.card, lane: heap.card.add_streamless_lane() }
    }

    /// Call before the stream is destroyed.
    pub fn close(&self) {
        self.lane.queue.as_ref().inspect(|queue| queue.close());
    }

    /// Makes later work on `other` wait for the work that is now on this stream.
    ///
    /// # Safety
    ///
    /// `other` is a valid stream of the heap's context, and nobody is capturing either.
    pub unsafe fn go_before(&self, other: CUstream) -> Result<(), DeviceError> {
        self.lane.queue.as_ref().map_or(Ok(()), |own| self.order(own.raw, raw(other)))
    }

    /// Makes later work on this stream wait for the work that is now on `other`.
    ///
    /// # Safety
    ///
    /// As for [`go_before`](Self::go_before).
    pub unsafe fn go_after(&self, other: CUstream) -> Result<(), DeviceError> {
        self.lane.queue.as_ref().map_or(Ok(()), |own| self.order(raw(other), own.raw))
    }

    fn order(&self, first: RawStream, then: RawStream) -> Result<(), DeviceError> {
        Ok(self.store.gpu.call(|driver| {
            let event = driver.record(first)?;
            let result = driver.wait(then, event);
            driver.recycle(event);
            result
        })?)
    }

    /// `size` is not zero, and nobody is capturing the stream.
    #[inline]
    pub fn allocate(&self, size: usize, name: &Name) -> Result<Block, DeviceError> {
        let (store, lane, holder) = (self.store, &self.lane, &name.0);
        serve_charged(LaneRequest { store, lane, size, holder, may_be_captured: false }, Block)
    }
}

/// Drops `guest` once the graph that `stream` is being captured into can no longer run, or never
/// if the driver cannot say when that is.
///
/// # Safety
///
/// `stream` is valid, and belongs to the context of `heap`. The drop does not call the driver.
pub unsafe fn keep_with_graph(heap: &DeviceHeap, stream: CUstream, guest: impl Send + 'static) {
    heap.card.gpu.tell(|driver| driver.attach_to_capture(raw(stream), Box::new(guest)));
}

fn raw(stream: CUstream) -> RawStream {
    RawStream(stream.expose_provenance())
}
