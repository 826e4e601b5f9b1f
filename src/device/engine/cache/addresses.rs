//! The reserved addresses of a mapped cache that have no memory behind them.
//!
//! Each such *gap* is a live block of the cache's ranges, so no request is ever placed in one.

use super::{Ranges, Span};
use crate::device::engine::backend::backend_error;
use crate::device::engine::driver::Code;
use crate::device::engine::supply::Supply;
use crate::source::AllocError;
use std::collections::BTreeMap;

/// Where to map memory so that a request fits.
pub(super) struct Site {
    pub(super) gap: Span,
    /// How much of the gap's start has to be mapped.
    pub(super) lacking: usize,
    /// The free ranges at either end, as far as the request needs them.
    pub(super) neighbours: Span,
}

#[derive(Default)]
pub(super) struct Addresses {
    /// The end of each, by its start.
    reservations: BTreeMap<usize, usize>,
    gaps: BTreeMap<usize, usize>,
}

impl Addresses {
    pub(super) fn is_empty(&self) -> bool {
        self.reservations.is_empty()
    }

    /// The place where `size` bytes need the least new mapping.
    pub(super) fn find_site(&self, ranges: &Ranges, size: usize, page: usize) -> Option<Site> {
        let site = |(&start, &end): (&usize, &usize)| {
            // Reservations may touch, and a block cannot lie in two.
            let is_inside = |edge| !self.reservations.contains_key(&edge);
            let before = ranges.free_range_at(start - 1).filter(|_| is_inside(start));
            let first = before.map_or(start, |free| free.start);
            let lacking = size.saturating_sub(start - first).max(1).next_multiple_of(page);
            if lacking <= end - start {
                return Some(Site { gap: start..end, lacking, neighbours: first..end });
            }
            let last = ranges.free_range_at(end).filter(|_| is_inside(end))?.end;
            let site = Site { gap: start..end, lacking: end - start, neighbours: first..last };
            (last - first >= size).then_some(site)
        };
        self.gaps.iter().filter_map(site).min_by_key(|site| (site.lacking, site.gap.len()))
    }

    /// Adds a gap of `wanted` bytes, or of as few as `least` if addresses are short.
    pub(super) fn reserve(
        &mut self,
        (ranges, supply): (&Ranges, &Supply),
        least: usize,
        wanted: usize,
    ) -> Result<(), AllocError> {
        let span = supply.reserve(wanted).or_else(|_| supply.reserve(least)).map_err(|code| {
            backend_error(if code == Code::OUT_OF_MEMORY { Code::NO_ADDRESSES } else { code })
        })?;
        let adopted = ranges.adopt_segment(&span, 1);
        // SAFETY: on an error, nobody has seen the reservation.
        adopted.inspect_err(|_| unsafe { supply.unreserve(span.clone()) })?;
        self.reservations.insert(span.start, span.end);
        self.gaps.insert(span.start, span.end);
        Ok(())
    }

    /// Makes `span`, the start of a gap, a live block of the caller's.
    pub(super) fn occupy(&mut self, ranges: &Ranges, span: &Span) -> Result<(), AllocError> {
        let end = self.gaps[&span.start];
        if span.end < end {
            ranges.divide_block()?;
            self.gaps.insert(span.end, end);
        }
        self.gaps.remove(&span.start);
        Ok(())
    }

    /// Takes over a live block that has nothing mapped.
    pub(super) fn vacate(&mut self, ranges: &Ranges, mut span: Span) {
        if !self.reservations.contains_key(&span.end)
            && let Some(end) = self.gaps.remove(&span.end)
        {
            span.end = end;
            ranges.join_blocks();
        }
        if !self.reservations.contains_key(&span.start)
            && let Some((&start, &end)) = self.gaps.range(..span.start).next_back()
            && end == span.start
        {
            span.start = start;
            ranges.join_blocks();
        }
        self.gaps.insert(span.start, span.end);
    }

    /// Ends the reservations that are one gap.
    pub(super) fn shrink(&mut self, ranges: &Ranges, supply: &Supply) {
        let Self { reservations, gaps } = self;
        reservations.retain(|&start, &mut end| {
            let is_unused = gaps.get(&start) == Some(&end);
            if is_unused {
                gaps.remove(&start);
                ranges.disown_segment(&(start..end));
                // SAFETY: it is a whole reservation with nothing mapped, and is in no cache.
                unsafe { supply.unreserve(start..end) };
            }
            !is_unused
        });
    }
}
