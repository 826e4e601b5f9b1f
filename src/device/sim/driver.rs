//! The driver of the simulated card.

use super::card::{Card, PAGE, Work};
use crate::device::engine::driver::{
    ALIGN, Access, Code, Driver, Keeper, Memory, RawEvent, RawGraph, RawStream, Transfer,
};
use std::alloc::{self, Layout};
use std::ops::Range;
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) struct SimDriver {
    capacity: usize,
    card: Mutex<Card>,
}

/// A simulated stream's handle is never reissued, and only the heap has it.
struct SimStream;

impl Keeper for SimStream {
    fn is_last(&self) -> bool {
        true
    }
}

impl SimDriver {
    pub(crate) fn new(capacity: usize) -> Self {
        Self { capacity, card: Mutex::default() }
    }

    pub(crate) fn card(&self) -> MutexGuard<'_, Card> {
        self.card.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts a driver call.
    fn call(&self) -> Result<MutexGuard<'_, Card>, Code> {
        let mut card = self.card();
        card.driver_calls += 1;
        card.fault.map_or(Ok(card), Err)
    }

    fn call_with_room(&self, size: usize) -> Result<MutexGuard<'_, Card>, Code> {
        let card = self.call()?;
        if size > card.free_bytes(self.capacity) { Err(Code::OUT_OF_MEMORY) } else { Ok(card) }
    }
}

fn pinned_layout(size: usize) -> Result<Layout, Code> {
    Layout::from_size_align(size.max(1), ALIGN).map_err(|_| Code::OUT_OF_MEMORY)
}

impl Driver for SimDriver {
    fn capacity(&self) -> usize {
        self.capacity
    }

    fn free_bytes(&self) -> Result<usize, Code> {
        Ok(self.call()?.free_bytes(self.capacity))
    }

    fn allocate(&self, memory: Memory, size: usize) -> Result<usize, Code> {
        let mut card = self.call_with_room(if memory == Memory::Card { size } else { 0 })?;
        let start = match memory {
            Memory::Card => {
                let start = card.new_addresses(size)?;
                card.back(start..start + size, 1);
                start
            }
            // SAFETY: the layout's size is not zero.
            Memory::Pinned => match unsafe { alloc::alloc(pinned_layout(size)?) } {
                start if start.is_null() => return Err(Code::OUT_OF_MEMORY),
                start => start.expose_provenance(),
            },
        };
        card.sizes.insert(start, size);
        Ok(start)
    }

    unsafe fn free(&self, memory: Memory, start: usize) -> Result<(), Code> {
        let mut card = self.call()?;
        let size = card.sizes.remove(&start).ok_or(Code::INVALID_VALUE)?;
        match memory {
            Memory::Card => card.unback(start..start + size),
            Memory::Pinned => {
                card.check_idle(start..start + size);
                let start = ptr::with_exposed_provenance_mut(start);
                // SAFETY: `allocate` got this memory with this layout, and the caller is done.
                unsafe { alloc::dealloc(start, pinned_layout(size)?) };
            }
        }
        Ok(())
    }

    fn page_size(&self) -> Option<usize> {
        Some(PAGE)
    }

    fn reserve(&self, size: usize) -> Result<usize, Code> {
        self.call()?.new_addresses(size)
    }

    unsafe fn unreserve(&self, start: usize, size: usize) -> Result<(), Code> {
        let mapped = self.call()?.is_backed_anywhere(start..start + size);
        if mapped { Err(Code::INVALID_VALUE) } else { Ok(()) }
    }

    unsafe fn map(&self, start: usize, size: usize) -> Result<(), Code> {
        self.call_with_room(size)?.back(start..start + size, size / PAGE);
        Ok(())
    }

    unsafe fn unmap(&self, start: usize, size: usize) -> Result<(), Code> {
        self.call()?.unback(start..start + size);
        Ok(())
    }

    fn new_stream(&self) -> Result<(RawStream, Box<dyn Keeper>), Code> {
        Ok((RawStream(self.call()?.new_handle()), Box::new(SimStream)))
    }

    fn default_stream(&self, _stream: RawStream) -> Box<dyn Keeper> {
        Box::new(SimStream)
    }

    fn is_capturing(&self, stream: RawStream) -> Result<bool, Code> {
        Ok(self.call()?.captures.contains_key(&stream.0))
    }

    fn record(&self, stream: RawStream) -> Result<RawEvent, Code> {
        let mut card = self.call()?;
        let (event, now) = (card.new_handle(), card.order.now(stream.0));
        card.events.insert(event, now);
        Ok(RawEvent(event))
    }

    fn recycle(&self, event: RawEvent) {
        self.card().events.remove(&event.0);
    }

    fn wait(&self, stream: RawStream, event: RawEvent) -> Result<(), Code> {
        let card = &mut *self.call()?;
        card.order.wait(stream.0, card.events.get(&event.0).ok_or(Code::INVALID_VALUE)?);
        Ok(())
    }

    fn is_complete(&self, event: RawEvent) -> Result<bool, Code> {
        let card = self.call()?;
        Ok(card.order.is_complete(card.events.get(&event.0).ok_or(Code::INVALID_VALUE)?))
    }

    fn synchronize(&self, event: RawEvent) -> Result<(), Code> {
        let card = &mut *self.call()?;
        card.order.complete(card.events.get(&event.0).ok_or(Code::INVALID_VALUE)?);
        Ok(())
    }

    fn drain(&self, stream: RawStream) -> Result<(), Code> {
        let order = &mut self.call()?.order;
        order.complete(&order.now(stream.0));
        Ok(())
    }

    unsafe fn transfer(&self, stream: RawStream, what: Transfer, size: usize) -> Result<(), Code> {
        // SAFETY: the caller keeps both sides valid until the work has run.
        unsafe { self.call()?.submit(stream.0, Work::Transfer(what, size)) };
        Ok(())
    }

    fn note_use(&self, stream: RawStream, range: Range<usize>, access: Access) {
        // SAFETY: a simulated kernel touches no host memory.
        unsafe { self.card().submit(stream.0, Work::Kernel(range, access)) };
    }

    fn begin_capture(&self, stream: RawStream) -> Result<(), Code> {
        let mut card = self.call()?;
        if stream == RawStream::LEGACY || card.captures.contains_key(&stream.0) {
            return Err(Code::CAPTURE_UNSUPPORTED);
        }
        card.captures.insert(stream.0, Vec::new());
        Ok(())
    }

    fn end_capture(&self, stream: RawStream) -> Result<RawGraph, Code> {
        let mut card = self.call()?;
        let work = card.captures.remove(&stream.0).ok_or(Code::INVALID_VALUE)?;
        let graph = card.new_handle();
        card.graphs.insert(graph, work);
        Ok(RawGraph(graph))
    }

    unsafe fn launch(&self, graph: RawGraph, stream: RawStream) -> Result<(), Code> {
        let mut card = self.call()?;
        for work in card.graphs.get(&graph.0).ok_or(Code::INVALID_VALUE)?.clone() {
            // SAFETY: the caller keeps the memory that the graph refers to valid.
            unsafe { card.submit(stream.0, work) };
        }
        Ok(())
    }

    unsafe fn destroy(&self, graph: RawGraph) {
        self.card().graphs.remove(&graph.0);
    }
}
