//! A block in a caller's hands.

use super::cache::Span;
use super::driver::{Access, Code, Memory};
use super::lane::{Lane, Tier};
use super::ledger::Holder;
use super::queue::{Capturer, Queue};
use super::store::Store;
use super::uses::{Ending, Users};
use std::mem;
use std::sync::{Arc, OnceLock};

/// Boxed, since it is moved many times on a warm request. The shelf keeps the box.
pub(super) type Grant = Box<Granted>;

/// A block, and the way back for it.
pub(super) struct Granted {
    pub(super) lane: Arc<Lane>,
    pub(super) tier: Tier,
    pub(super) block: Span,
    /// Its place in the ledger.
    pub(super) slot: usize,
}

impl Granted {
    /// Returns the block to its cache.
    ///
    /// # Safety
    ///
    /// Only work on its lane's stream may still touch it.
    pub(super) unsafe fn release(self) {
        // SAFETY: the grant ends here, and the rest is the caller's promise.
        unsafe { self.lane.release(self.tier, self.block) };
    }
}

pub(crate) struct Allocation {
    /// `None` for zero bytes.
    grant: Option<Grant>,
    /// Made when the block is first used on a stream other than its lane's, or in a capture.
    users: OnceLock<Arc<Users>>,
}

impl Allocation {
    pub(crate) fn empty() -> Self {
        Self { grant: None, users: OnceLock::new() }
    }

    #[inline]
    pub(super) fn new(grant: Grant) -> Self {
        Self { grant: Some(grant), users: OnceLock::new() }
    }

    /// Zero for zero bytes.
    #[inline]
    pub(crate) fn start(&self) -> usize {
        self.grant.as_ref().map_or(0, |grant| grant.block.start)
    }

    #[inline]
    pub(crate) fn lane(&self) -> Option<&Arc<Lane>> {
        self.grant.as_ref().map(|grant| &grant.lane)
    }

    pub(crate) fn set_holder(&self, holder: Holder) {
        if let Some(grant) = self.grant.as_ref().filter(|it| !it.lane.store.gpu.is_forked()) {
            grant.lane.ledger().rename(grant.slot, holder);
        }
    }

    fn users(&self, lane: &Lane) -> &Arc<Users> {
        self.users.get_or_init(|| Arc::new(Users::new(lane.queue.clone())))
    }

    /// Call before work on the block is queued on `queue`, the calling thread's stream. A write
    /// needs the only borrow of the buffer, and the borrow lasts until the work is queued.
    #[inline]
    pub(crate) fn use_on(&self, queue: &Arc<Queue>, access: Access) -> Result<(), Code> {
        self.use_until(queue, access, Ending::Unannounced)
    }

    /// Like `use_on`, for work that the caller waits for before the borrow ends.
    pub(crate) fn use_and_wait(&self, queue: &Arc<Queue>, access: Access) -> Result<(), Code> {
        self.use_until(queue, access, Ending::Awaited)
    }

    /// Like `use_on` around `enqueue`, and later users wait only for that work.
    pub(crate) fn use_briefly(
        &self,
        queue: &Arc<Queue>,
        access: Access,
        enqueue: impl FnOnce() -> Result<(), Code>,
    ) -> Result<(), Code> {
        let Some(lane) = self.lane() else { return Ok(()) };
        self.use_until(queue, access, Ending::Announced)?;
        enqueue().inspect(|()| self.users(lane).mark_end(queue))
    }

    #[inline]
    fn use_until(&self, queue: &Arc<Queue>, access: Access, ending: Ending) -> Result<(), Code> {
        let Some(grant) = &self.grant else { return Ok(()) };
        queue.gpu.health()?;
        let capturer = queue.capturer()?;
        let is_home = grant.lane.queue.as_ref().is_some_and(|home| Arc::ptr_eq(home, queue));
        if is_home && capturer == Capturer::Nobody && self.users.get().is_none() {
            return Ok(());
        }
        let users = self.users(&grant.lane);
        if capturer == Capturer::Heap
            && let Some(scope) = &mut *queue.scope.lock()
        {
            scope.note(grant, users, access);
            return Ok(());
        }
        refuse_unfinished_graph(&grant.lane)?;
        match (capturer, grant.lane.store.memory) {
            // The host could be reading the memory when somebody launches that graph.
            (Capturer::Other, Memory::Pinned) => Err(Code::CAPTURING),
            (Capturer::Other, Memory::Card) => {
                refuse_shared_capture(grant.lane.store, queue)?;
                users.join_foreign_graph(queue, access)
            }
            _ => users.order(queue, access, ending),
        }
    }

    /// Notes a read by work that the caller itself puts after the earlier work on the block.
    pub(crate) fn note_read_on(&self, queue: &Arc<Queue>) {
        self.lane().inspect(|lane| self.users(lane).add_reader(queue));
    }

    /// Makes a new block of a private lane part of its capture. Fails if another thread has ended
    /// the capture, since the graph would overwrite a block that it does not know of.
    pub(super) fn join_capture(&self, queue: &Queue) -> Result<(), Code> {
        let Some(grant) = &self.grant else { return Ok(()) };
        let users = self.users(&grant.lane);
        let mut scope = queue.scope.lock();
        let scope = scope.as_mut().filter(|scope| Arc::ptr_eq(&scope.lane, &grant.lane));
        // A launch may write here on behalf of the block's earlier owners in the capture.
        scope.map(|scope| scope.note(grant, users, Access::Write)).ok_or(Code::CAPTURING)
    }

    /// Blocks until the work that conflicts with `access` has run. For use by the host, or by a
    /// stream that the heap cannot fence later.
    pub(crate) fn settle(&self, access: Access) -> Result<(), Code> {
        let Some(lane) = self.lane() else { return Ok(()) };
        lane.store.gpu.health()?;
        refuse_unfinished_graph(lane)?;
        self.users(lane).settle(access)
    }
}

/// A block of a running capture may be reused within it, so no other stream can share it yet.
fn refuse_unfinished_graph(lane: &Arc<Lane>) -> Result<(), Code> {
    let Some(queue) = lane.queue.as_ref().filter(|_| lane.is_private()) else { return Ok(()) };
    match &*queue.scope.lock() {
        Some(scope) if Arc::ptr_eq(&scope.lane, lane) => Err(Code::CAPTURING),
        _ => Ok(()),
    }
}

/// A graph is launched on the stream that began its capture. Once other streams have joined that,
/// the driver does not say which one it was, so later work could not be put after a launch.
fn refuse_shared_capture(store: &Store, queue: &Queue) -> Result<(), Code> {
    let Some(id) = queue.capture_id()? else { return Ok(()) };
    let lanes = store.lanes();
    let queues = lanes.iter().filter(|lane| !lane.is_private()).flat_map(|lane| &lane.queue);
    for other in queues.filter(|other| other.raw != queue.raw) {
        if other.capture_id()? == Some(id) {
            return Err(Code::SHARED_CAPTURE);
        }
    }
    Ok(())
}

impl Drop for Allocation {
    #[inline]
    fn drop(&mut self) {
        let Some(grant) = self.grant.take() else { return };
        match self.users.take() {
            users if grant.lane.store.gpu.is_forked() => mem::forget((grant, users)),
            Some(users) => users.keep(grant),
            None => grant.lane.store.free(grant, Vec::new()),
        }
    }
}
