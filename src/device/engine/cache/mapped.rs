//! Handles of the card's memory, mapped into reserved addresses as they are needed.
//!
//! The driver charges by the handle, whatever its size, so a block gets few and large ones. When
//! idle handles lie scattered, they are *stitched*: mapped a second time, side by side, where the
//! request needs them. Queued work still reaches them by their old addresses, and is on the same
//! stream as whatever comes next. Those addresses are unmapped once that work has run.
//!
//! # Invariants
//!
//! 1. A handle has one address in `mappings`. Any other is `stale`.
//! 2. Gaps and stale addresses are live blocks of `ranges`, so only mapped memory is ever free.
//!
//! Model: `device::stitching_against_trim`.

use super::addresses::{Addresses, Site};
use super::{Cache, MIB, Patience, Ranges, Span, new_ranges};
use crate::device::engine::backend::refusal;
use crate::device::engine::copy_out;
use crate::device::engine::driver::RawHandle;
use crate::device::engine::gpu::Fence;
use crate::device::engine::lane::Lane;
use crate::device::engine::supply::Failures;
use crate::source::AllocError;
use crate::sys::Locked;
use std::collections::BTreeMap;
use std::sync::Arc;

/// The least growth rises by a page for each so many handles, which bounds their number.
const HANDLES_PER_STEP: usize = 40;
const SMALLEST_RESERVATION: usize = 256 * MIB;

/// A handle cannot move while any block lies in it, so each should be a small part of the card or
/// the limit. They are larger only in a cache that would otherwise have thousands.
fn largest_handle(lane: &Lane, state: &State) -> usize {
    (lane.store.most() / 256).clamp(12 * MIB, 64 * MIB).max(state.held / 1024)
}

#[derive(Clone, Copy)]
struct Mapping {
    size: usize,
    handle: RawHandle,
}

/// The old addresses of a handle that has moved.
struct Stale {
    span: Span,
    /// Follows all the work that uses them.
    fence: Option<Arc<Fence>>,
}

#[derive(Default)]
struct State {
    addresses: Addresses,
    /// By their start.
    mappings: BTreeMap<usize, Mapping>,
    /// Oldest first.
    stale: Vec<Stale>,
    held: usize,
    /// How many handles have been stitched by choice.
    moves: usize,
}

pub(in crate::device::engine) struct MappedCache {
    page: usize,
    ranges: Ranges,
    state: Locked<State>,
}

impl MappedCache {
    pub(in crate::device::engine) fn new(page: usize) -> Self {
        Self { page, ranges: new_ranges(), state: Locked::new(State::default()) }
    }

    /// Maps `mapping` at the start of the site's gap, and frees those addresses for requests.
    fn map(
        &self,
        (lane, state): (&Lane, &mut State),
        site: &mut Site,
        mapping: Mapping,
    ) -> Result<(), AllocError> {
        let span = site.gap.start..site.gap.start + mapping.size;
        state.addresses.occupy(&self.ranges, &span)?;
        // SAFETY: the addresses were a gap, and the handle is ours and has this size.
        let map =
            lane.store.gpu.call(|it| unsafe { it.map(span.start, span.len(), mapping.handle) });
        if let Err(code) = map {
            state.addresses.vacate(&self.ranges, span);
            return Err(refusal(code, mapping.size));
        }
        state.mappings.insert(span.start, mapping);
        (site.gap.start, site.lacking) = (span.end, site.lacking.saturating_sub(mapping.size));
        // SAFETY: `occupy` made it our block. Only the lane's own work can touch the handle.
        unsafe { self.ranges.release_span(span) };
        Ok(())
    }

    /// Whether to spend driver calls on stitching while there is room to grow instead. A workload
    /// that keeps needing what has moved away uses up its moves, grows, and so settles.
    fn is_worth_stitching(&self, lane: &Lane, state: &State, site: &Site, size: usize) -> bool {
        let in_use = state.held.saturating_sub(self.ranges.cached_bytes()) + size;
        let needed = in_use.max(lane.account.highest());
        let earned = (state.held / (32 * MIB)).min(256) + lane.ledger().allocs() as usize / 1024;
        state.held + site.lacking > needed + needed / 64 && state.moves < 64 + earned
    }

    /// Moves idle handles of at least `smallest` bytes to the site, until it lacks nothing.
    fn stitch(
        &self,
        (lane, state): (&Lane, &mut State),
        site: &mut Site,
        smallest: usize,
    ) -> Result<(), AllocError> {
        let is_idle = |start: usize, size: usize| {
            !site.neighbours.contains(&start)
                && self.ranges.free_range_at(start).is_some_and(|free| start + size <= free.end)
        };
        let sizes = state.mappings.iter().map(|(&start, mapping)| (mapping.size, start));
        let mut idle: Vec<_> =
            sizes.filter(|&(size, start)| size >= smallest && is_idle(start, size)).collect();
        idle.sort_unstable();
        while site.lacking != 0 {
            idle.truncate(idle.partition_point(|&(size, _)| size <= site.gap.len()));
            // The smallest that is enough, or else the largest.
            let Some(largest) = idle.len().checked_sub(1) else { break };
            let enough = idle.partition_point(|&(size, _)| size < site.lacking);
            let (size, start) = idle.remove(enough.min(largest));
            let old = start..start + size;
            if !self.ranges.take_span(&old) {
                continue;
            }
            let mapping = state.mappings[&start];
            // SAFETY: on an error the block that was just taken is still mapped, and only there.
            let put_back = |_: &AllocError| unsafe { self.ranges.release_span(old.clone()) };
            self.map((lane, state), site, mapping).inspect_err(put_back)?;
            state.mappings.remove(&start);
            state.stale.push(Stale { span: old, fence: None });
        }
        Ok(())
    }

    /// Maps new handles at the site, until it lacks nothing.
    fn extend(
        &self,
        (lane, state): (&Lane, &mut State),
        site: &mut Site,
    ) -> Result<(), AllocError> {
        let supply = lane.store.supply();
        // Finding out handle by handle would take the whole card from its other users for a while.
        let room = supply.room_for(site.lacking)?;
        let step = state.mappings.len() / HANDLES_PER_STEP * self.page;
        let spare = (room - site.lacking) / 16 / self.page * self.page;
        let mut bytes = site.lacking.max(step.min(site.lacking + spare)).min(site.gap.len());
        let each = bytes.div_ceil(bytes.div_ceil(largest_handle(lane, state)));
        while bytes != 0 {
            let size = each.next_multiple_of(self.page).min(bytes);
            let handle = supply.create(size)?;
            // SAFETY: on an error the handle is mapped nowhere, and nobody else has seen it.
            let destroy = |_: &AllocError| unsafe { supply.destroy(handle, size) };
            self.map((lane, state), site, Mapping { size, handle }).inspect_err(destroy)?;
            state.held += size;
            bytes -= size;
        }
        Ok(())
    }

    fn find_site(
        &self,
        (lane, state): (&Lane, &mut State),
        size: usize,
    ) -> Result<Site, AllocError> {
        loop {
            if let Some(site) = state.addresses.find_site(&self.ranges, size, self.page) {
                return Ok(site);
            }
            // In proportion to the cache, so that many small lanes do not use up the addresses.
            let least = size.next_multiple_of(self.page);
            let wanted = least.saturating_add(state.held).saturating_mul(32);
            let most = lane.store.capacity.saturating_mul(2).min(usize::MAX / 4).max(least);
            let wanted = wanted.max(SMALLEST_RESERVATION).min(most).next_multiple_of(self.page);
            state.addresses.reserve((&self.ranges, lane.store.supply()), least, wanted)?;
        }
    }

    /// Fences the stale addresses that have no fence yet, and unmaps those whose fence has passed.
    fn retire_stale(&self, lane: &Lane, state: &mut State) {
        if let Some(queue) = &lane.queue {
            let mut now = None;
            for stale in state.stale.iter_mut().filter(|stale| stale.fence.is_none()) {
                stale.fence = now.get_or_insert_with(|| queue.fence().ok()).clone();
            }
        }
        let has_passed = |stale: &&Stale| match &stale.fence {
            Some(fence) => fence.is_passed() == Ok(true),
            None => lane.queue.is_none(),
        };
        let count = state.stale.iter().take_while(has_passed).count();
        let passed: Vec<_> = state.stale.drain(..count).collect();
        // SAFETY: the work that could use these addresses has run.
        let left = unsafe { self.unmap_stale((lane, state), passed) };
        state.stale.splice(..0, left);
    }

    /// Returns those that the driver failed to unmap.
    ///
    /// # Safety
    ///
    /// No queued work uses the addresses.
    unsafe fn unmap_stale(&self, at: (&Lane, &mut State), mut stale: Vec<Stale>) -> Vec<Stale> {
        // SAFETY: the caller's promise, and each is one mapping and a live block of ours.
        stale.retain(|stale| !unsafe { self.unmap((at.0, at.1), &stale.span) });
        stale
    }

    /// # Safety
    ///
    /// `span` is one mapping and a live block of the caller's, and no queued work uses it.
    unsafe fn unmap(&self, (lane, state): (&Lane, &mut State), span: &Span) -> bool {
        // SAFETY: the caller's promise is the callee's.
        let result = lane.store.gpu.call(|driver| unsafe { driver.unmap(span.start, span.len()) });
        result.map(|()| state.addresses.vacate(&self.ranges, span.clone())).is_ok()
    }
}

impl Cache for MappedCache {
    fn take(&self, size: usize, _is_tight: bool) -> Option<Span> {
        self.ranges.take_cached(size, usize::MAX)
    }

    fn grow(&self, lane: &Lane, size: usize, _: &Failures) -> Result<Span, AllocError> {
        let state = &mut *self.state.lock();
        self.retire_stale(lane, state);
        // It repeats only if another thread of the same stream takes what was mapped.
        loop {
            if let Some(block) = self.take(size, false) {
                return Ok(block);
            }
            let mut site = self.find_site((lane, state), size)?;
            if self.is_worth_stitching(lane, state, &site, size) {
                let smallest = site.lacking.min(largest_handle(lane, state)) / 4;
                let stale = state.stale.len();
                self.stitch((lane, state), &mut site, smallest)?;
                state.moves += state.stale.len() - stale;
            }
            if site.lacking != 0 && lane.store.supply().room_for(site.lacking).is_err() {
                self.stitch((lane, state), &mut site, 0)?;
            }
            if site.lacking != 0 {
                self.extend((lane, state), &mut site)?;
            }
            self.retire_stale(lane, state);
            // With a range that fits, only a lack of host memory for the records makes `take` fail.
            self.ranges.divide_block().map(|()| self.ranges.join_blocks())?;
        }
    }

    unsafe fn release(&self, block: Span) {
        // SAFETY: the caller's promise is the callee's.
        unsafe { self.ranges.release_span(block) };
    }

    fn give_back(&self, lane: &Lane, patience: Patience) -> usize {
        let mut state = self.state.lock();
        let is_idle =
            |&start: &usize, it: &mut Mapping| self.ranges.take_span(&(start..start + it.size));
        let idle: Vec<_> = state.mappings.extract_if(.., is_idle).collect();
        // Memory is not free until its old addresses are unmapped too, so those go along.
        let mut stale = if idle.is_empty() { Vec::new() } else { std::mem::take(&mut state.stale) };
        drop(state);
        let has_run = !idle.is_empty() && lane.has_run_its_work(patience);

        let (state, supply) = (&mut *self.state.lock(), lane.store.supply());
        if has_run {
            // SAFETY: they were stale before the fence that has just passed.
            stale = unsafe { self.unmap_stale((lane, state), stale) };
        }
        let (may_leave, before) = (has_run && stale.is_empty(), state.held);
        state.stale.splice(..0, stale);
        for (start, mapping) in idle {
            let span = start..start + mapping.size;
            // SAFETY: it is a mapping that we took whole, before the fence. It is destroyed only
            // once it is unmapped everywhere, and otherwise is free memory again.
            unsafe {
                if may_leave && self.unmap((lane, state), &span) {
                    supply.destroy(mapping.handle, mapping.size);
                    state.held -= mapping.size;
                } else {
                    state.mappings.insert(start, mapping);
                    self.ranges.release_span(span);
                }
            }
        }
        state.addresses.shrink(&self.ranges, supply);
        before - state.held
    }

    fn list(&self, spans: &mut Vec<Span>) {
        let first = spans.len();
        let copy = |state: &State, spans: &mut Vec<Span>| {
            for (&start, mapping) in &state.mappings {
                match spans[first..].last_mut() {
                    Some(run) if run.end == start => run.end += mapping.size,
                    _ => spans.push(start..start + mapping.size),
                }
            }
        };
        copy_out(&self.state, spans, |state| state.mappings.len(), copy);
    }

    fn is_empty(&self) -> bool {
        self.state.lock().addresses.is_empty()
    }

    fn tidy(&self, lane: &Lane) {
        self.retire_stale(lane, &mut self.state.lock());
    }
}
