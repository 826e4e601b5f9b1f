//! The memory of one graph, which is blocks of the lane that it was captured on.
//!
//! The graph is launched only on that lane's stream. So blocks go both ways with no fence, and a
//! small graph costs only its own bytes.

use super::{Cache, MIB, Patience, Ranges, Span, add_with_block, new_ranges, take_idle};
use crate::device::engine::copy_out;
use crate::device::engine::driver::ALIGN;
use crate::device::engine::lane::{Lane, Tier};
use crate::device::engine::supply::Failures;
use crate::source::AllocError;
use crate::sys::Locked;
use std::sync::Arc;

/// Segments grow with the graph up to this size, so that its blocks can merge.
const LARGEST_SHARED: usize = 20 * MIB;

pub(in crate::device::engine) struct GraphCache {
    parent: Arc<Lane>,
    ranges: Ranges,
    segments: Locked<Vec<Span>>,
}

impl GraphCache {
    pub(in crate::device::engine) fn new(parent: Arc<Lane>) -> Self {
        Self { parent, ranges: new_ranges(), segments: Locked::new(Vec::new()) }
    }

    /// # Safety
    ///
    /// The segment came from the parent, is in no cache, and no graph refers to it.
    unsafe fn return_to_parent(&self, segment: Span) {
        // SAFETY: the caller's promise. Any launch that touched it is on the parent's stream.
        unsafe { self.parent.release(Tier::of(segment.len()), segment) };
    }
}

impl Cache for GraphCache {
    fn take(&self, size: usize, _is_tight: bool) -> Option<Span> {
        self.ranges.take_cached(size, usize::MAX)
    }

    fn grow(&self, _: &Lane, size: usize, failures: &Failures) -> Result<Span, AllocError> {
        let bytes: usize = self.segments.lock().iter().map(Span::len).sum();
        let spacious = if failures.is_short() { 0 } else { (bytes / 2).min(LARGEST_SHARED) };
        let segment = self.parent.allocate(size.max(spacious / ALIGN * ALIGN), failures)?;
        let block = add_with_block(&self.ranges, &segment, size);
        match block {
            Ok(_) => self.segments.lock().push(segment),
            // SAFETY: nobody has seen the segment.
            Err(_) => unsafe { self.return_to_parent(segment) },
        }
        block
    }

    unsafe fn release(&self, block: Span) {
        // SAFETY: the caller's promise is the callee's.
        unsafe { self.ranges.release_span(block) };
    }

    fn give_back(&self, _: &Lane, _: Patience) -> usize {
        let idle = take_idle(&self.ranges, &mut self.segments.lock());
        for segment in idle {
            self.ranges.disown_segment(&segment);
            // SAFETY: it has just left this cache, and a lane gives back only after its graph.
            unsafe { self.return_to_parent(segment) };
        }
        0
    }

    fn list(&self, spans: &mut Vec<Span>) {
        copy_out(&self.segments, spans, Vec::len, |all, out| out.extend_from_slice(all));
    }

    fn is_empty(&self) -> bool {
        self.segments.lock().is_empty()
    }
}
