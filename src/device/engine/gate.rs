//! The way between a lane and the memory that all lanes share.
//!
//! # Invariants
//!
//! Memory leaves only after the lane's stream has run its queued work, and never while a graph
//! refers to it. What cannot leave yet is kept, and `trim` tries again.

use super::backend::{Backend, Device};
use super::lane::Lane;
use super::queue::Queue;
use crate::layer::{Limited, Locked};
use crate::source::{Addr, AllocError, Block, Paging, Request, Source};
use crate::sys::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sys::sync::{AtomicBool, AtomicUsize};
use std::mem;
use std::sync::{Arc, Weak};

enum Leaving {
    Block(Block<Device>),
    Reservation { start: Addr<Device>, size: usize, committed: usize },
}

pub(super) struct Gate {
    inner: &'static Limited<Backend>,
    lane: Weak<Lane>,
    queue: Option<Arc<Queue>>,
    /// Set while a graph refers to the lane's memory.
    shut: AtomicBool,
    delayed: Locked<Vec<Leaving>>,
    // ORDERING: Relaxed throughout. Only a figure.
    held: AtomicUsize,
}

impl Gate {
    pub(super) fn new(
        inner: &'static Limited<Backend>,
        lane: Weak<Lane>,
        queue: Option<Arc<Queue>>,
        shut: bool,
    ) -> Self {
        let (shut, delayed) = (AtomicBool::new(shut), Locked::new(Vec::new()));
        Self { inner, lane, queue, shut, delayed, held: AtomicUsize::new(0) }
    }

    pub(super) fn held(&self) -> usize {
        self.held.load(Relaxed)
    }

    pub(super) fn is_shut(&self) -> bool {
        // ORDERING: Acquire pairs with the Release in `open`, so that a later fence follows the
        // graph's last launch.
        self.shut.load(Acquire)
    }

    pub(super) fn open(&self) {
        // ORDERING: Release pairs with the Acquire in `is_shut`.
        self.shut.store(false, Release);
    }

    fn may_leave(&self) -> bool {
        !self.is_shut() && self.queue.as_ref().is_none_or(|queue| queue.drain().is_ok())
    }

    /// # Safety
    ///
    /// `leaving` came through this gate, and only work that is already queued can touch it.
    unsafe fn leave(&self, leaving: Leaving) {
        if !self.may_leave() {
            return self.delayed.lock().push(leaving);
        }
        // SAFETY: it is the inner source's, and the stream has run what was queued.
        let bytes = unsafe {
            match leaving {
                Leaving::Block(block) => {
                    self.inner.release(block);
                    block.size
                }
                Leaving::Reservation { start, size, committed } => {
                    self.inner.unreserve(start, size, committed);
                    committed
                }
            }
        };
        self.held.fetch_sub(bytes, Relaxed);
    }

    fn enter<T>(
        &self,
        bytes: usize,
        obtain: impl FnOnce() -> Result<T, AllocError>,
    ) -> Result<T, AllocError> {
        if let Some(lane) = self.lane.upgrade() {
            lane.before_growth(bytes);
        }
        obtain().inspect(|_| _ = self.held.fetch_add(bytes, Relaxed))
    }
}

// SAFETY: blocks come from the inner source and go back to it unchanged.
unsafe impl Source for Gate {
    type Space = Device;

    fn quantum(&self) -> usize {
        self.inner.quantum()
    }

    fn granted_size(&self, size: usize) -> Option<usize> {
        self.inner.granted_size(size)
    }

    fn allocate(&self, request: Request) -> Result<Block<Device>, AllocError> {
        let bytes = self.granted_size(request.size()).unwrap_or(usize::MAX);
        self.enter(bytes, || self.inner.allocate(request))
    }

    unsafe fn release(&self, block: Block<Device>) {
        // SAFETY: the caller gives the block up.
        unsafe { self.leave(Leaving::Block(block)) };
    }

    fn trim(&self) -> usize {
        let (before, delayed) = (self.held(), mem::take(&mut *self.delayed.lock()));
        // SAFETY: each was given up earlier, and has not left.
        delayed.into_iter().for_each(|leaving| unsafe { self.leave(leaving) });
        before.saturating_sub(self.held())
    }

    #[inline]
    fn paging(&self) -> Option<&dyn Paging<Device>> {
        self.inner.paging().map(|_| self as &dyn Paging<Device>)
    }
}

// SAFETY: every call goes unchanged to the inner source's paging, at once or later.
unsafe impl Paging<Device> for Gate {
    fn page_size(&self) -> usize {
        self.inner.page_size()
    }

    fn reserve(&self, size: usize) -> Result<Addr<Device>, AllocError> {
        self.inner.reserve(size)
    }

    unsafe fn unreserve(&self, start: Addr<Device>, size: usize, committed: usize) {
        // SAFETY: the caller gives the reservation up.
        unsafe { self.leave(Leaving::Reservation { start, size, committed }) };
    }

    unsafe fn commit(
        &self,
        start: Addr<Device>,
        size: usize,
        dense: bool,
    ) -> Result<(), AllocError> {
        // SAFETY: our reservations are the inner source's.
        self.enter(size, || unsafe { self.inner.commit(start, size, dense) })
    }

    unsafe fn purge(&self, start: Addr<Device>, size: usize) -> bool {
        // SAFETY: the pages are the inner source's, and the stream has run what was queued.
        let purged = self.may_leave() && unsafe { self.inner.purge(start, size) };
        if purged {
            self.held.fetch_sub(size, Relaxed);
        }
        purged
    }
}
