//! The heap's own graph capture, and the memory that a graph keeps.

use super::allocation::Grant;
use super::driver::{Access, Code, RawGraph, Transfer};
use super::gpu::Fence;
use super::lane::Lane;
use super::queue::{Capturer, Queue};
use super::uses::{Ending, Users};
use crate::sys::sync::Ordering::Relaxed;
use std::collections::BTreeMap;
use std::mem;
use std::ops::Range;
use std::sync::{Arc, Weak};

struct Touch {
    users: Weak<Users>,
    access: Access,
    origin: Origin,
}

enum Origin {
    /// A block from the capture's own lane, which may be freed and reused within the capture.
    Inside(Range<usize>),
    Outside {
        _kept: Arc<Users>,
    },
}

/// A capture in progress.
pub(super) struct Scope {
    /// Serves the stream's requests meanwhile.
    pub(super) lane: Arc<Lane>,
    /// Follows all the real work on the stream, which gets no more until the capture ends.
    pub(super) start: Arc<Fence>,
    touched: BTreeMap<usize, Touch>,
}

impl Scope {
    /// Notes captured work on a block. Each launch puts that work in order.
    pub(super) fn note(&mut self, grant: &Grant, users: &Arc<Users>, access: Access) {
        let touch = self.touched.entry(Arc::as_ptr(users).addr()).or_insert_with(|| Touch {
            users: Arc::downgrade(users),
            access,
            origin: match Arc::ptr_eq(&grant.lane, &self.lane) {
                true => Origin::Inside(grant.block.clone()),
                false => Origin::Outside { _kept: Arc::clone(users) },
            },
        });
        if access == Access::Write {
            touch.access = access;
        }
    }
}

/// Ends the capture when dropped, as when the capturing code panics.
pub(crate) struct Capture(Option<Arc<Queue>>);

impl Capture {
    /// Starts to capture the stream of `lane`, which is the calling thread's.
    pub(crate) fn begin(lane: &Arc<Lane>, queue: &Arc<Queue>) -> Result<Self, Code> {
        queue.gpu.health()?;
        let mut scope = queue.scope.lock();
        let start = queue.record()?;
        queue.gpu.call(|driver| driver.begin_capture(queue.raw))?;
        let lane = lane.store.add_graph_lane(lane);
        *scope = Some(Scope { lane, start, touched: BTreeMap::new() });
        queue.has_scope.store(true, Relaxed);
        Ok(Self(Some(Arc::clone(queue))))
    }

    pub(crate) fn finish(mut self) -> Result<Recording, Code> {
        self.0.take().map_or(Err(Code::CAPTURING), end)
    }
}

fn end(queue: Arc<Queue>) -> Result<Recording, Code> {
    let mut scope = queue.scope.lock();
    let Scope { lane, touched, .. } = scope.take().ok_or(Code::CAPTURING)?;
    queue.has_scope.store(false, Relaxed);
    let graph = queue.gpu.call(|driver| driver.end_capture(queue.raw));
    // Under the lock, which keeps other streams off these blocks.
    let zeroed = touched.values().try_for_each(|touch| touch.zero_if_new(&queue));
    drop(scope);
    let graph = graph.inspect_err(|_| lane.end_of_graph())?;
    let alive = touched.values().filter_map(|it| Some((it.users.upgrade()?, it.access)));
    let recording = Recording { graph, queue, lane, buffers: alive.collect() };
    zeroed.map(|()| recording)
}

impl Touch {
    /// A buffer that outlives its capture can be read before any launch has filled it.
    fn zero_if_new(&self, queue: &Queue) -> Result<(), Code> {
        match &self.origin {
            Origin::Inside(span) if self.users.strong_count() != 0 => {
                let zero = Transfer::Zero { to: span.start };
                // SAFETY: the block is in a lane of this stream, whose memory outlasts its work.
                queue.gpu.call(|driver| unsafe { driver.transfer(queue.raw, zero, span.len()) })
            }
            _ => Ok(()),
        }
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        self.0.take().map(end);
    }
}

/// A graph, with the memory that it refers to.
pub(crate) struct Recording {
    graph: RawGraph,
    queue: Arc<Queue>,
    lane: Arc<Lane>,
    buffers: Vec<(Arc<Users>, Access)>,
}

impl Recording {
    /// Whether the stream that was captured can be named on the calling thread.
    pub(crate) fn is_here(&self) -> bool {
        self.queue.is_here()
    }

    /// # Safety
    ///
    /// `is_here` holds. Memory in the graph that is not the heap's stays valid until it has run,
    /// and no other use of a buffer in it is being queued meanwhile.
    pub(crate) unsafe fn launch(&self) -> Result<(), Code> {
        if self.queue.capturer()? != Capturer::Nobody {
            return Err(Code::CAPTURING);
        }
        for (users, access) in &self.buffers {
            users.order(&self.queue, *access, Ending::Unannounced)?;
        }
        // SAFETY: `self` keeps the graph and the heap's memory, and the caller the rest.
        self.queue.gpu.call(|driver| unsafe { driver.launch(self.graph, self.queue.raw) })
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        if self.queue.gpu.is_forked() {
            return mem::forget(mem::take(&mut self.buffers));
        }
        // SAFETY: nobody else has the graph.
        unsafe { self.queue.gpu.driver.destroy(self.graph) };
        self.lane.end_of_graph();
        self.lane.store.retry.wake_waiters();
    }
}
