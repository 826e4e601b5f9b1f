//! A block in a caller's hands.

use super::capture::Scope;
use super::driver::{Access, Code, Memory};
use super::lane::{Grant, Lane};
use super::ledger::Holder;
use super::queue::{Capturer, Queue};
use super::store::Store;
use super::uses::{Ending, Users};
use crate::device::balances::Charge;
use crate::device::host_limit::exempt;
use std::mem;
use std::sync::{Arc, OnceLock};

pub(crate) struct Allocation {
    pub(crate) store: &'static Store,
    /// `None` for zero bytes.
    grant: Option<Grant>,
    /// Made when the block is first used on a stream other than its lane's, or in a capture.
    users: OnceLock<Arc<Users>>,
}

impl Allocation {
    #[inline]
    pub(super) fn new(store: &'static Store, grant: Option<Grant>) -> Self {
        Self { store, grant, users: OnceLock::new() }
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
        if let Some(grant) = self.grant.as_ref().filter(|_| !self.store.gpu.is_forked()) {
            grant.lane.ledger.rename(grant.slot, holder);
        }
    }

    /// The budget is credited when the block is freed, which a graph can put off.
    pub(crate) fn set_charge(&mut self, charge: Charge) {
        if let Some(grant) = &mut self.grant {
            grant.charge = Some(charge);
        }
    }

    fn users(&self, lane: &Lane) -> &Arc<Users> {
        let new = || Arc::new(Users::new(&self.store.shared, lane.queue.clone()));
        self.users.get_or_init(|| exempt(new))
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
            && self.store.card().captures.of(queue).is_some_and(|it| it.note(grant, users, access))
        {
            return Ok(());
        }
        self.refuse_unfinished_graph(&grant.lane)?;
        match (capturer, self.store.supply().memory) {
            // The host could be reading the memory when somebody launches that graph.
            (Capturer::Other, Memory::Pinned) => Err(Code::CAPTURING),
            (Capturer::Other, Memory::Card) => {
                refuse_shared_capture(self.store, queue)?;
                users.join_foreign_graph(queue, access)
            }
            _ => users.order(queue, access, ending),
        }
    }

    /// Notes a read by work that the caller itself puts after the earlier work on the block.
    pub(crate) fn note_read_on(&self, queue: &Arc<Queue>) {
        self.lane().inspect(|lane| self.users(lane).add_reader(queue));
    }

    /// Makes a new block of the lane of `scope` part of that capture. Fails if another thread has
    /// ended it, since the graph would overwrite a block that it does not know of.
    pub(super) fn join_capture(&self, scope: &Scope) -> Result<(), Code> {
        let Some(grant) = &self.grant else { return Ok(()) };
        // A launch may write here on behalf of the block's earlier owners in the capture.
        let is_noted = scope.note(grant, self.users(&grant.lane), Access::Write);
        if is_noted { Ok(()) } else { Err(Code::CAPTURING) }
    }

    /// Blocks until the work that conflicts with `access` has run. For use by the host, or by a
    /// stream that the heap cannot fence later.
    pub(crate) fn settle(&self, access: Access) -> Result<(), Code> {
        let Some(lane) = self.lane() else { return Ok(()) };
        self.store.gpu.health()?;
        self.refuse_unfinished_graph(lane)?;
        self.users(lane).settle(access)
    }

    /// The last of its users frees the block. In a forked child nobody does.
    #[inline(never)]
    fn leave_to_users(&mut self) {
        match (self.grant.take(), self.users.take()) {
            (Some(grant), Some(users)) if !self.store.gpu.is_forked() => users.keep(grant),
            forked_or_empty => mem::forget(forked_or_empty),
        }
    }

    /// A block of a running capture may be reused within it, so no other stream can share it yet.
    fn refuse_unfinished_graph(&self, lane: &Arc<Lane>) -> Result<(), Code> {
        if self.store.captures.is_served_by(lane) { Err(Code::CAPTURING) } else { Ok(()) }
    }
}

/// A graph is launched on the stream that began its capture. Once other streams have joined that,
/// the driver does not say which one it was, so later work could not be put after a launch.
fn refuse_shared_capture(store: &Store, queue: &Queue) -> Result<(), Code> {
    let Some(id) = queue.capture_id()? else { return Ok(()) };
    let lanes = store.lanes.all();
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
        match &mut self.grant {
            Some(grant) if self.users.get().is_none() && !self.store.gpu.is_forked() => {
                // SAFETY: with no users it was only ever on its lane's stream. The grant ends here.
                unsafe { self.store.shared.free(grant) }
            }
            _ => self.leave_to_users(),
        }
    }
}
