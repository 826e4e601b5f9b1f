//! The streams that have used a buffer, and the waits that put their work in order.
//!
//! # Invariants
//!
//! All work on the block is on the writer's or a reader's stream, or is ordered before work that
//! is. A use with no fence yet is fenced late. That covers its work, because a conflicting use
//! needs a borrow of the buffer that starts only after that work was queued.

use super::allocation::Grant;
use super::driver::{Access, Code};
use super::gpu::Fence;
use super::queue::Queue;
use crate::sys::Locked;
use std::mem;
use std::sync::{Arc, Weak};

/// How the heap learns that a piece of work has been queued.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    /// It does not: other code queues it.
    Unannounced,
    /// The caller calls `mark_end`.
    Announced,
    /// The caller waits for the work before its borrow of the buffer ends.
    Awaited,
}

/// A use by a graph that other code has captured, and launches on `queue` when it likes.
struct GraphUse {
    /// The driver keeps it alive while the graph can run.
    graph: Weak<()>,
    /// Weak, since the driver's thread that ends the graph must not destroy a stream.
    queue: Weak<Queue>,
    access: Access,
}

pub(super) struct Use {
    queue: Arc<Queue>,
    /// A point after the work, if one has been taken.
    end: Option<Arc<Fence>>,
    /// Some of the work was queued by other code, which does not say when it has done so.
    unannounced: bool,
}

impl Use {
    fn is_on(&self, queue: &Arc<Queue>) -> bool {
        Arc::ptr_eq(&self.queue, queue)
    }

    fn fence(&self) -> Result<Arc<Fence>, Code> {
        self.end.clone().map_or_else(|| self.queue.fence(), Ok)
    }
}

/// One look at the uses of buffers that were dropped before it began. It records at most one
/// event on each stream, and stops asking about a stream at its first unfinished use.
pub(super) struct Poll {
    wait: bool,
    streams: Vec<Progress>,
}

struct Progress {
    queue: Arc<Queue>,
    now: Option<Result<Arc<Fence>, Code>>,
    passed: Option<Arc<Fence>>,
    is_behind: bool,
}

impl Poll {
    pub(super) fn new(wait: bool) -> Self {
        Self { wait, streams: Vec::new() }
    }

    /// Whether the work is complete, after waiting for it if the poll waits.
    pub(super) fn is_over(&mut self, used: &mut Use) -> bool {
        let index = self.streams.iter().position(|it| used.is_on(&it.queue)).unwrap_or_else(|| {
            let queue = Arc::clone(&used.queue);
            self.streams.push(Progress { queue, now: None, passed: None, is_behind: false });
            self.streams.len() - 1
        });
        let stream = &mut self.streams[index];
        if used.end.is_none() {
            used.end = stream.now.get_or_insert_with(|| used.queue.fence()).clone().ok();
        }
        let Some(end) = &used.end else { return false };
        if stream.passed.as_ref().is_some_and(|passed| Arc::ptr_eq(passed, end)) {
            return true;
        }
        let is_over = match self.wait {
            true => end.synchronize().is_ok(),
            false => !stream.is_behind && end.is_passed() == Ok(true),
        };
        match is_over {
            true => stream.passed = Some(Arc::clone(end)),
            false => stream.is_behind = true,
        }
        is_over
    }
}

#[derive(Default)]
struct State {
    /// Its stream may have read the block too.
    writer: Option<Use>,
    readers: Vec<Use>,
    graphs: Vec<GraphUse>,
    /// The block, once the buffer is gone and only graphs refer to it.
    grant: Option<Grant>,
}

impl State {
    fn use_on(&mut self, queue: &Arc<Queue>) -> Option<&mut Use> {
        self.writer.iter_mut().chain(&mut self.readers).find(|used| used.is_on(queue))
    }

    fn conflicts(&self, access: Access) -> impl Iterator<Item = &Use> {
        self.writer.iter().chain(self.readers.iter().filter(move |_| access == Access::Write))
    }

    /// The streams, other than `queue`, on which a graph may at any time run conflicting work.
    fn graph_conflicts(&mut self, queue: Option<&Arc<Queue>>, access: Access) -> Vec<Arc<Queue>> {
        self.graphs.retain(|used| used.graph.strong_count() != 0);
        let conflicts = |used: &&GraphUse| used.access == Access::Write || access == Access::Write;
        let queues = self.graphs.iter().filter(conflicts).filter_map(|used| used.queue.upgrade());
        queues.filter(|other| queue.is_none_or(|queue| !Arc::ptr_eq(queue, other))).collect()
    }
}

pub(super) struct Users(Locked<State>);

impl Users {
    /// `home` has the work of the block's earlier owners, and any of this buffer's so far.
    pub(super) fn new(home: Option<Arc<Queue>>) -> Self {
        let writer = home.map(|queue| Use { queue, end: None, unannounced: true });
        Self(Locked::new(State { writer, ..State::default() }))
    }

    /// Makes the next work on `queue` follow the earlier work that it conflicts with.
    pub(super) fn order(
        &self,
        queue: &Arc<Queue>,
        access: Access,
        ending: Ending,
    ) -> Result<(), Code> {
        let (state, announced) = (&mut *self.0.lock(), ending == Ending::Announced);
        for other in state.graph_conflicts(Some(queue), access) {
            // Earlier launches can be waited for. A later one would not wait for this work.
            if ending != Ending::Awaited {
                return Err(Code::IN_FOREIGN_GRAPH);
            }
            queue.wait(&*other.fence()?)?;
        }
        if access == Access::Read
            && let Some(used) = state.use_on(queue)
        {
            (used.end, used.unannounced) = (None, used.unannounced || !announced);
            return Ok(());
        }
        (state.conflicts(access).filter(|used| !used.is_on(queue)))
            .try_for_each(|used| queue.wait(&*used.fence()?))?;
        let used = Use { queue: Arc::clone(queue), end: None, unannounced: !announced };
        match access {
            Access::Read => state.readers.push(used),
            Access::Write => {
                state.writer = Some(used);
                state.readers.clear();
            }
        }
        Ok(())
    }

    /// Lets somebody else's capture of `queue` use the block, which then lasts as long as the graph.
    pub(super) fn join_foreign_graph(
        self: &Arc<Self>,
        queue: &Arc<Queue>,
        access: Access,
    ) -> Result<(), Code> {
        let mut state = self.0.lock();
        if !state.graph_conflicts(Some(queue), access).is_empty() {
            return Err(Code::IN_FOREIGN_GRAPH);
        }
        // A stream that is being captured cannot wait for another, so the host does.
        (state.conflicts(access).filter(|used| !used.is_on(queue)))
            .try_for_each(|used| used.fence()?.synchronize())?;
        let graph = Arc::new(());
        let used = GraphUse { graph: Arc::downgrade(&graph), queue: Arc::downgrade(queue), access };
        state.graphs.push(used);
        drop(state);
        queue.gpu.driver.attach_to_capture(queue.raw, Box::new((graph, Arc::clone(self))));
        Ok(())
    }

    /// Makes later writes, and the block's reuse, follow the work on `queue`.
    pub(super) fn add_reader(&self, queue: &Arc<Queue>) {
        let state = &mut *self.0.lock();
        match state.use_on(queue) {
            Some(used) => (used.end, used.unannounced) = (None, true),
            None => {
                state.readers.push(Use { queue: Arc::clone(queue), end: None, unannounced: true })
            }
        }
    }

    /// Fences the use on `queue` now, so that nobody need wait for that stream's later work.
    pub(super) fn mark_end(&self, queue: &Arc<Queue>) {
        if let Some(used) = self.0.lock().use_on(queue).filter(|used| !used.unannounced) {
            used.end = queue.fence().ok();
        }
    }

    /// Blocks until the work that conflicts with `access` has run.
    pub(super) fn settle(&self, access: Access) -> Result<(), Code> {
        let state = &mut *self.0.lock();
        state.graph_conflicts(None, access).iter().try_for_each(|queue| queue.drain())?;
        state.conflicts(access).try_for_each(|used| used.fence()?.synchronize())?;
        // Another thread may be about to queue a read on the writer's stream.
        state.readers.extend(state.writer.take());
        if access == Access::Write {
            state.readers.clear();
        }
        Ok(())
    }

    /// Takes over the block, which is freed when the last graph lets go of this.
    pub(super) fn keep(&self, grant: Grant) {
        self.0.lock().grant = Some(grant);
    }
}

impl Drop for Users {
    fn drop(&mut self) {
        let State { writer, readers: mut uses, grant, .. } = mem::take(&mut *self.0.lock());
        let Some(grant) = grant else { return };
        uses.extend(writer);
        if let Some(home) = &grant.lane.queue {
            uses.retain(|used| !used.is_on(home));
        }
        grant.lane.store.free(grant, uses);
    }
}
