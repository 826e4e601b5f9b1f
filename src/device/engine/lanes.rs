//! A store's list of lanes: finding a stream's, and retiring those whose stream is gone.

use super::cache::Patience;
use super::copy_out;
use super::driver::{Code, Keeper, RawStream};
use super::lane::Lane;
use super::queue::{Queue, this_thread};
use super::store::Store;
use std::cell::RefCell;
use std::sync::{Arc, Weak};

std::thread_local! {
    /// The lanes of this thread's default streams, so that finding them takes no shared lock.
    /// A lane is not retired while its thread lives.
    static OWN_LANES: RefCell<Vec<Weak<Lane>>> = const { RefCell::new(Vec::new()) };
}

impl Store {
    pub(crate) fn lanes(&self) -> Vec<Arc<Lane>> {
        let mut lanes = Vec::new();
        copy_out(&self.lanes, &mut lanes, Vec::len, |all, out| out.extend_from_slice(all));
        lanes
    }

    /// The lane of the stream that `raw` means on this thread, if the heap keeps that stream.
    pub(crate) fn find_lane(&self, raw: RawStream) -> Option<Arc<Lane>> {
        find(&self.lanes.lock(), raw)
    }

    /// Like `find_lane`, and starts to keep the stream if need be.
    pub(crate) fn lane_for(
        &'static self,
        raw: RawStream,
        keeper: impl FnOnce() -> Box<dyn Keeper>,
    ) -> Result<Arc<Lane>, Code> {
        self.gpu.health()?;
        if let Some(lane) = self.find_lane(raw) {
            return Ok(lane);
        }
        let thread = match (raw, this_thread()) {
            // The legacy stream is ordered with an exiting thread's own.
            (RawStream::PER_THREAD, None) => return self.default_lane(RawStream::LEGACY),
            (RawStream::PER_THREAD, thread) => thread,
            _ => None,
        };
        self.try_retire_lanes(Patience::None, None);
        let queue = Arc::new(Queue::new(self.gpu, raw, Some(keeper()), thread));
        let new = Lane::new(self, Some(queue));
        let mut lanes = self.lanes.lock();
        Ok(find(&lanes, raw).unwrap_or_else(|| {
            lanes.push(Arc::clone(&new));
            Arc::clone(&new)
        }))
    }

    /// `raw` is the legacy or the per-thread stream.
    pub(crate) fn default_lane(&'static self, raw: RawStream) -> Result<Arc<Lane>, Code> {
        let look_up = || self.lane_for(raw, || self.gpu.driver.default_stream(raw));
        if raw != RawStream::PER_THREAD {
            return look_up();
        }
        let is_ours = |lane: &Arc<Lane>| {
            std::ptr::eq(lane.store, self) && lane.queue.as_ref().is_some_and(|it| it.is_here())
        };
        let known =
            OWN_LANES.try_with(|own| own.borrow().iter().flat_map(Weak::upgrade).find(is_ours));
        known.ok().flatten().map_or_else(
            || {
                let lane = look_up()?;
                let _ = OWN_LANES.try_with(|own| own.borrow_mut().push(Arc::downgrade(&lane)));
                Ok(lane)
            },
            Ok,
        )
    }

    pub(crate) fn new_stream_lane(&'static self) -> Result<Arc<Lane>, Code> {
        let (raw, keeper) = self.gpu.call(|driver| driver.new_stream())?;
        self.lane_for(raw, || keeper)
    }

    /// A lane for a stream that somebody else may destroy, after closing the lane's queue.
    pub(crate) fn add_borrowed_lane(&'static self, raw: RawStream) -> Arc<Lane> {
        self.add(Lane::new(self, Some(Arc::new(Queue::new(self.gpu, raw, None, None)))))
    }

    /// A lane whose free blocks no stream may still touch.
    pub(crate) fn add_streamless_lane(&'static self) -> Arc<Lane> {
        self.add(Lane::new(self, None))
    }

    pub(super) fn add_graph_lane(&self, parent: &Arc<Lane>) -> Arc<Lane> {
        self.add(Lane::for_graph(parent))
    }

    fn add(&self, lane: Arc<Lane>) -> Arc<Lane> {
        self.lanes.lock().push(Arc::clone(&lane));
        lane
    }

    /// Like `retire_lanes`, unless another thread is giving memory back, which may take long.
    pub(super) fn try_retire_lanes(&self, patience: Patience, heir: Option<&Lane>) {
        if let Some(_alone) = self.releasing.try_lock() {
            self.retire_lanes(patience, heir);
        }
    }

    /// Gives back the memory of graphs and streams that are gone, or hands it to `heir`, and lets
    /// go of the streams. The caller has locked `releasing`.
    pub(super) fn retire_lanes(&self, patience: Patience, heir: Option<&Lane>) -> usize {
        let graph_is_gone = |lane: &Arc<Lane>| lane.is_private() && !lane.serves_graph();
        let stream_is_gone = |lane: &Arc<Lane>| {
            !lane.is_private()
                && lane.queue.as_ref().is_some_and(|queue| queue.is_abandoned())
                // The list has one reference, and so has each block on the shelf.
                && lane.ledger().with_shelved(|shelved| Arc::strong_count(lane) == 1 + shelved)
        };
        // Graphs first, since their memory goes to their streams' lanes, which they keep alive.
        self.retire(graph_is_gone, patience, None) + self.retire(stream_is_gone, patience, heir)
    }

    fn retire(
        &self,
        is_over: impl Fn(&Arc<Lane>) -> bool,
        patience: Patience,
        heir: Option<&Lane>,
    ) -> usize {
        // They stay listed while they empty, so that a failed request finds their memory.
        let mut over: Vec<_> = self.lanes.lock().iter().filter(|it| is_over(it)).cloned().collect();
        let give_back = |lane: &Arc<Lane>| {
            if !lane.is_private() {
                lane.clear_shelf();
            }
            heir.inspect(|heir| lane.bequeath(heir));
            lane.give_back(patience)
        };
        let given = over.iter().map(give_back).sum();
        over.retain(|lane| lane.is_empty());
        if !over.is_empty() {
            let is_done = |lane: &Arc<Lane>| {
                // Somebody may have found the lane, used it and let go of it since.
                over.iter().any(|it| Arc::ptr_eq(it, lane))
                    && Arc::strong_count(lane) == 2
                    && lane.is_empty()
            };
            self.lanes.lock().retain(|lane| !is_done(lane));
        }
        given
    }
}

fn find(lanes: &[Arc<Lane>], raw: RawStream) -> Option<Arc<Lane>> {
    let is_it = |queue: &Arc<Queue>| queue.raw == raw && queue.keeper.is_some() && queue.is_here();
    lanes.iter().find(|lane| !lane.is_private() && lane.queue.as_ref().is_some_and(is_it)).cloned()
}
