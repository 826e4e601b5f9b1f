//! An arena's list of lanes: finding a stream's, and retiring those whose stream is gone.

use super::arena::Arena;
use super::driver::{Code, Keeper, RawStream};
use super::lane::Lane;
use super::queue::{Queue, this_thread};
use std::sync::Arc;

impl Arena {
    pub(crate) fn lanes(&self) -> Vec<Arc<Lane>> {
        self.lanes.lock().clone()
    }

    /// The lane of the stream that `raw` means on this thread, if the heap holds that stream.
    pub(crate) fn find_lane(&self, raw: RawStream) -> Option<Arc<Lane>> {
        find(&self.lanes.lock(), raw)
    }

    /// Like `find_lane`, and starts to hold the stream if need be.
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
        self.retire_lanes();
        let queue = Arc::new(Queue::new(self.gpu, raw, keeper(), thread));
        let new = Lane::new(self, Some(queue), false);
        let mut lanes = self.lanes.lock();
        Ok(find(&lanes, raw).unwrap_or_else(|| {
            lanes.push(Arc::clone(&new));
            Arc::clone(&new)
        }))
    }

    /// `raw` is the legacy or the per-thread stream.
    pub(crate) fn default_lane(&'static self, raw: RawStream) -> Result<Arc<Lane>, Code> {
        self.lane_for(raw, || self.gpu.driver.default_stream(raw))
    }

    pub(crate) fn new_stream_lane(&'static self) -> Result<Arc<Lane>, Code> {
        let (raw, keeper) = self.gpu.call(|driver| driver.new_stream())?;
        self.lane_for(raw, || keeper)
    }

    /// A lane whose free blocks no stream may still touch.
    pub(crate) fn add_host_lane(&'static self) -> Arc<Lane> {
        self.add(Lane::new(self, None, false))
    }

    pub(super) fn add_private_lane(&'static self, queue: &Arc<Queue>) -> Arc<Lane> {
        self.add(Lane::new(self, Some(Arc::clone(queue)), true))
    }

    fn add(&self, lane: Arc<Lane>) -> Arc<Lane> {
        self.lanes.lock().push(Arc::clone(&lane));
        lane
    }

    /// Gives back the memory of streams and graphs that are gone, and lets go of the streams.
    pub(super) fn retire_lanes(&self) -> usize {
        let is_over = |lane: &Arc<Lane>, owners: usize| {
            let abandoned = || lane.queue.as_ref().is_some_and(|queue| queue.is_abandoned());
            Arc::strong_count(lane) == owners && (lane.is_private || abandoned())
        };
        // They stay listed while they empty, so that a failed request finds their memory.
        let over: Vec<_> = self.lanes.lock().iter().filter(|it| is_over(it, 1)).cloned().collect();
        let given = over.iter().map(|lane| lane.trim()).sum();
        if !over.is_empty() {
            let is_done = |lane: &Arc<Lane>| {
                over.iter().any(|it| Arc::ptr_eq(it, lane)) && is_over(lane, 2) && lane.held() == 0
            };
            self.lanes.lock().retain(|lane| !is_done(lane));
        }
        given
    }
}

fn find(lanes: &[Arc<Lane>], raw: RawStream) -> Option<Arc<Lane>> {
    let is_it = |queue: &Arc<Queue>| queue.raw == raw && queue.is_here();
    lanes.iter().find(|lane| !lane.is_private && lane.queue.as_ref().is_some_and(is_it)).cloned()
}
