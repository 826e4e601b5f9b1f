//! What all the lanes of a store draw on: the driver's memory, under the limit.

use super::backend::{Backend, Device, backend_error, refusal};
use super::census::Census;
use super::driver::{Code, Memory, RawHandle};
use super::gpu::Gpu;
use crate::layer::Limited;
use crate::source::{Addr, AllocError, Block, Request, Source, Usage};
use crate::sys::Locked;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;

/// What one request has learnt from its failures.
#[derive(Default)]
pub(super) struct Failures {
    /// The smallest `cuMemAlloc` that failed, and the card's free bytes then.
    allocation: Cell<Option<(usize, usize)>>,
    is_short: Cell<bool>,
}

impl Failures {
    /// Whether the card or the limit has refused the request.
    pub(super) fn is_short(&self) -> bool {
        self.is_short.get()
    }

    pub(super) fn note_refusal(&self) {
        self.is_short.set(true);
    }
}

pub(crate) struct Supply {
    pub(crate) limited: Limited<Backend>,
    pub(super) census: Census,
    gpu: &'static Gpu,
    memory: Memory,
    /// The end of each allocation and reservation, by its start.
    spans: Locked<BTreeMap<usize, usize>>,
}

impl Supply {
    pub(super) fn new(gpu: &'static Gpu, memory: Memory) -> Self {
        let (limited, spans) = (Limited::new(Backend { gpu, memory }, None), BTreeMap::new());
        Self { limited, census: Census::new(), gpu, memory, spans: Locked::new(spans) }
    }

    /// Whether `address` lies in memory or addresses that the driver gave to the heap.
    pub(crate) fn covers(&self, address: usize) -> bool {
        self.spans.lock().range(..=address).next_back().is_some_and(|(_, &end)| address < end)
    }

    /// The driver does not say how much more host memory it would pin.
    fn free_bytes(&self) -> Result<Option<usize>, AllocError> {
        let ask = || self.gpu.call(|driver| driver.free_bytes()).map_err(backend_error);
        (self.memory == Memory::Card).then(ask).transpose()
    }

    /// The bytes that both the limit and the card have left, or the error for wanting `least`.
    pub(super) fn room_for(&self, least: usize) -> Result<usize, AllocError> {
        let (held, limit) = (self.limited.held(), self.limited.limit().unwrap_or(usize::MAX));
        if least > limit.saturating_sub(held) {
            return Err(AllocError::OverLimit { requested: least, held, limit });
        }
        let room = self.free_bytes()?.unwrap_or(usize::MAX).min(limit.saturating_sub(held));
        if least > room { Err(AllocError::Exhausted { requested: least }) } else { Ok(room) }
    }

    /// One driver allocation. A `cuMemAlloc` that fails takes over 100 ms, so none is made that is
    /// sure to, or that has failed for this request unless the card has had more free since.
    pub(super) fn obtain(
        &self,
        size: usize,
        failures: &Failures,
    ) -> Result<Range<usize>, AllocError> {
        let block = self.limited.charged(size, || {
            let Some(free) = self.free_bytes()? else {
                return self.limited.inner().allocate(Request::new(size));
            };
            let earlier = failures.allocation.get();
            if size > free || earlier.is_some_and(|(failed, then)| size >= failed && free <= then) {
                return Err(AllocError::Exhausted { requested: size });
            }
            let result = self.limited.inner().allocate(Request::new(size));
            result.inspect_err(|_| failures.allocation.set(Some((size, free))))
        })?;
        let span = block.addr.get()..block.addr.get() + size;
        self.spans.lock().insert(span.start, span.end);
        Ok(span)
    }

    /// Waits for all the work on the device, as the driver's frees do.
    ///
    /// # Safety
    ///
    /// `span` came from `obtain`, and nothing uses it, queued work included.
    pub(super) unsafe fn give_back(&self, span: Range<usize>) {
        self.spans.lock().remove(&span.start);
        // SAFETY: the caller's promise, and `obtain` charged the block's size.
        unsafe { self.limited.release(Block::new(Addr::new(span.start), span.len())) };
    }

    /// Memory that has no address yet.
    pub(super) fn create(&self, size: usize) -> Result<RawHandle, AllocError> {
        let create = || self.gpu.call(|driver| driver.create(size));
        self.limited.charged(size, || create().map_err(|code| refusal(code, size)))
    }

    /// # Safety
    ///
    /// `handle` came from `create` with this size, and is not used again.
    pub(super) unsafe fn destroy(&self, handle: RawHandle, size: usize) {
        // As in `Backend::release`, a failure leaves nothing to do.
        // SAFETY: the caller gives the handle up.
        let _ = self.gpu.call(|driver| unsafe { driver.release(handle) });
        self.limited.refund(size);
    }

    /// Addresses with no memory behind them.
    pub(super) fn reserve(&self, size: usize) -> Result<Range<usize>, Code> {
        let start = self.gpu.call(|driver| driver.reserve(size))?;
        self.spans.lock().insert(start, start + size);
        Ok(start..start + size)
    }

    /// # Safety
    ///
    /// `span` came from `reserve`, has nothing mapped, and is not used again.
    pub(super) unsafe fn unreserve(&self, span: Range<usize>) {
        self.spans.lock().remove(&span.start);
        // SAFETY: the caller's promise is the callee's.
        let _ = self.gpu.call(|driver| unsafe { driver.unreserve(span.start, span.len()) });
    }
}

// SAFETY: blocks come from the inner source and go back to it unchanged.
unsafe impl Source for Supply {
    type Space = Device;

    fn quantum(&self) -> usize {
        self.limited.quantum()
    }

    fn allocate(&self, request: Request) -> Result<Block<Device>, AllocError> {
        self.limited.allocate(request)
    }

    unsafe fn release(&self, block: Block<Device>) {
        // SAFETY: every live block of this source is one of the inner source.
        unsafe { self.limited.release(block) };
    }

    fn usage(&self) -> Usage {
        let usage = self.limited.usage();
        Usage { cached: usage.held.saturating_sub(self.census.in_use()), ..usage }
    }
}
