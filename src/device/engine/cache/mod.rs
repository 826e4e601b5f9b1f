//! The memory that a lane has for one tier of sizes: how it grows, and how it goes back.
//!
//! # Invariants
//!
//! Memory leaves a lane in three steps. It is taken out of the free ranges, then a fence is put on
//! the lane's stream, and only once that has passed does it go. Otherwise it is put back.
//! Model: `device::trim_against_use`.

mod addresses;
mod graph;
mod mapped;
mod pass_through;
mod segments;

pub(super) use graph::GraphCache;
pub(super) use mapped::MappedCache;
pub(super) use pass_through::PassThrough;
pub(super) use segments::SegmentCache;

use super::backend::Device;
use super::driver::ALIGN;
use super::lane::Lane;
use super::supply::Failures;
use crate::layer::Buffered;
use crate::source::{AllocError, Block, Request, Source};
use std::ops::Range;

const MIB: usize = 1 << 20;

/// Device addresses.
pub(super) type Span = Range<usize>;

/// How far a caller will go to give memory back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Patience {
    /// It is serving a request, which must not wait for the GPU.
    None,
    /// It has just waited for a stream, so it may risk a wait for work that the heap cannot see.
    IfIdle,
    /// It waits for queued work.
    Full,
}

pub(super) trait Cache: Send + Sync {
    /// Serves a request without the driver. `size` is a granted size.
    fn take(&self, size: usize, is_tight: bool) -> Option<Span>;

    /// Serves a request that `take` could not, without waiting for the GPU.
    fn grow(&self, lane: &Lane, size: usize, failures: &Failures) -> Result<Span, AllocError>;

    /// Never calls the driver.
    ///
    /// # Safety
    ///
    /// The block is a live one from this cache. Only work on the lane's stream may still touch it.
    unsafe fn release(&self, block: Span);

    /// Returns the bytes that reached the driver.
    fn give_back(&self, lane: &Lane, patience: Patience) -> usize;

    /// Adds the stretches of memory that it has.
    fn list(&self, spans: &mut Vec<Span>);

    fn is_empty(&self) -> bool;

    /// The host has just waited for the lane's stream.
    fn tidy(&self, _lane: &Lane) {}

    /// Itself, if its segments can go to another lane.
    fn as_segments(&self) -> Option<&SegmentCache> {
        None
    }
}

/// Best fit with splitting and merging, over segments that a cache brings.
type Ranges = Buffered<NoSource>;

fn new_ranges() -> Ranges {
    Buffered::new(NoSource, ALIGN)
}

struct NoSource;

// SAFETY: it grants nothing.
unsafe impl Source for NoSource {
    type Space = Device;

    fn quantum(&self) -> usize {
        ALIGN
    }

    fn allocate(&self, _: Request) -> Result<Block<Device>, AllocError> {
        Err(AllocError::Unsupported)
    }

    unsafe fn release(&self, _: Block<Device>) {}
}

/// Adds `segment`, and returns its first `size` bytes as a live block. The rest is free.
fn add_with_block(ranges: &Ranges, segment: &Span, size: usize) -> Result<Span, AllocError> {
    let (block, rest) = (segment.start..segment.start + size, segment.start + size..segment.end);
    ranges.adopt_segment(segment, 1 + usize::from(!rest.is_empty()))?;
    if !rest.is_empty() {
        // SAFETY: it is the second of the two blocks just added, which nobody has seen.
        unsafe { ranges.release_span(rest) };
    }
    Ok(block)
}

/// Moves the segments that have no live block out of `segments`. Each is then one live block.
fn take_idle(ranges: &Ranges, segments: &mut Vec<Span>) -> Vec<Span> {
    match ranges.cached_bytes() {
        0 => Vec::new(),
        _ => segments.extract_if(.., |segment| ranges.take_span(segment)).collect(),
    }
}
