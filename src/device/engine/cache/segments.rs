//! Segments from the driver's plain allocations.
//!
//! Freeing one waits for the whole device, so a request never trades old segments for a new one.
//! Instead new segments get room to spare, in which blocks can merge, and idle ones are traded for
//! a single large one when the host has waited for the device anyway.

use super::{Cache, MIB, Patience, Ranges, Span, add_with_block, new_ranges, take_idle};
use crate::device::engine::backend::DRIVER_PAGE;
use crate::device::engine::copy_out;
use crate::device::engine::driver::ALIGN;
use crate::device::engine::lane::{Lane, Tier};
use crate::device::engine::supply::Failures;
use crate::source::AllocError;
use crate::sys::Locked;
use crate::sys::sync::AtomicBool;
use crate::sys::sync::Ordering::Relaxed;

/// Blocks of under half this size share a segment of this size.
const SHARED_SEGMENT: usize = 20 * MIB;

#[derive(Default)]
struct State {
    segments: Vec<Span>,
    held: usize,
    most_held: usize,
    /// What was held at the first free. That is mostly a model's weights, which never move.
    resident: Option<usize>,
    /// The request that last made the cache grow.
    last_size: usize,
    /// `most_held` has risen since `tidy` last had its chance.
    has_grown: bool,
    /// What `tidy` gave back, and expects to be needed again.
    owed: usize,
}

pub(in crate::device::engine) struct SegmentCache {
    tier: Tier,
    ranges: Ranges,
    state: Locked<State>,
    /// A block has come back since the last growth.
    // ORDERING: Relaxed throughout. It only sways the size of the next segment.
    has_freed: AtomicBool,
}

/// The smallest segment of at least `least` bytes that blocks of `size` fill to within a 64th.
fn filled_by(size: usize, least: usize) -> usize {
    let mut bytes = (least / size).max(1) * size;
    while bytes.next_multiple_of(DRIVER_PAGE) - bytes > bytes / 64 {
        bytes += size;
    }
    bytes
}

impl SegmentCache {
    pub(in crate::device::engine) fn new(tier: Tier) -> Self {
        let (state, has_freed) = (Locked::new(State::default()), AtomicBool::new(false));
        Self { tier, ranges: new_ranges(), state, has_freed }
    }

    /// The size that a new segment for a block of `size` bytes should have, if there is room.
    fn wanted(&self, lane: &Lane, size: usize) -> usize {
        if self.tier == Tier::Small {
            return DRIVER_PAGE;
        }
        let (state, has_freed) = (&mut *self.state.lock(), self.has_freed.swap(false, Relaxed));
        if has_freed {
            state.resident.get_or_insert(state.held);
        }
        let plain = if size < SHARED_SEGMENT / 2 { SHARED_SEGMENT } else { size };
        // Idle bytes that could not serve this request show that the sizes vary. The more there
        // are, the more it pays to leave room for a larger request.
        let idle = self.ranges.cached_bytes();
        let spacious = state.resident.map_or(0, |resident| {
            let by_growth = (state.held.saturating_sub(resident) / 16).min(idle.saturating_mul(8));
            by_growth.max(size.saturating_mul(2).min(idle)).max(state.owed)
        });
        state.owed = 0;
        let is_tight = lane.store.is_tight_with(spacious);
        let wanted = if is_tight { plain } else { plain.max(spacious) };
        let is_repeat = std::mem::replace(&mut state.last_size, size) == size;
        if is_repeat && !has_freed { filled_by(size, wanted) } else { wanted }
    }

    fn note(&self, segment: Span) {
        let state = &mut *self.state.lock();
        state.held += segment.len();
        state.has_grown |= state.held > state.most_held;
        state.most_held = state.most_held.max(state.held);
        state.segments.push(segment);
    }

    /// Takes the idle segments out for good, if there are `fewest` and `may_leave` then agrees.
    fn withdraw(&self, fewest: usize, may_leave: impl FnOnce() -> bool) -> Vec<Span> {
        let idle = take_idle(&self.ranges, &mut self.state.lock().segments);
        let leaves = idle.len() >= fewest && may_leave();
        let state = &mut *self.state.lock();
        if !leaves {
            // SAFETY: `take_idle` made each a live block, which nobody else has.
            idle.iter().for_each(|segment| unsafe { self.ranges.release_span(segment.clone()) });
            state.segments.extend(idle);
            return Vec::new();
        }
        for segment in &idle {
            self.ranges.disown_segment(segment);
            state.held -= segment.len();
        }
        state.resident = state.resident.map(|resident| resident.min(state.held));
        idle
    }

    fn free_idle(&self, lane: &Lane, fewest: usize, patience: Patience) -> usize {
        let idle = self.withdraw(fewest, || lane.may_call_free(patience));
        let bytes = idle.iter().map(Span::len).sum();
        // SAFETY: each is one allocation with no live block, and its stream has run its work.
        idle.into_iter().for_each(|segment| unsafe { lane.store.supply().give_back(segment) });
        bytes
    }

    /// Hands the idle segments to another lane's cache, if the stream of `lane` has run its work.
    pub(in crate::device::engine) fn bequeath(&self, lane: &Lane, heir: &Self) {
        for segment in self.withdraw(1, || lane.has_run_its_work(Patience::None)) {
            // SAFETY: it has no live block, and no work touches it. It is one live block of
            // `heir` if it could be added, and otherwise belongs to no cache.
            unsafe {
                match heir.ranges.adopt_segment(&segment, 1) {
                    Ok(()) => {
                        heir.note(segment.clone());
                        heir.ranges.release_span(segment);
                    }
                    Err(_) => lane.store.supply().give_back(segment),
                }
            }
        }
    }
}

impl Cache for SegmentCache {
    fn take(&self, size: usize, is_tight: bool) -> Option<Span> {
        // On a card that is nearly full, a small block must not pin a large idle segment.
        let largest_to_split = size.saturating_mul(2).max(SHARED_SEGMENT);
        self.ranges.take_cached(size, if is_tight { largest_to_split } else { usize::MAX })
    }

    fn grow(&self, lane: &Lane, size: usize, failures: &Failures) -> Result<Span, AllocError> {
        let supply = lane.store.supply();
        // The driver packs only allocations of up to half a page together.
        let unit = |bytes: usize| if bytes > DRIVER_PAGE / 2 { DRIVER_PAGE } else { ALIGN };
        let least = size.next_multiple_of(unit(size));
        let room = supply.room_for(least)?;
        let room = if room < DRIVER_PAGE { room.min(DRIVER_PAGE / 2) } else { room };
        let wanted = self.wanted(lane, size).next_multiple_of(DRIVER_PAGE);
        let wanted = wanted.min(room / unit(room) * unit(room)).max(least);
        let segment = match supply.obtain(wanted, failures) {
            Err(error) if wanted > least && error.is_temporary() => supply.obtain(least, failures),
            result => result,
        }?;
        let block = add_with_block(&self.ranges, &segment, size);
        match block {
            Ok(_) => self.note(segment),
            // SAFETY: nobody has seen the segment.
            Err(_) => unsafe { supply.give_back(segment) },
        }
        block
    }

    unsafe fn release(&self, block: Span) {
        self.has_freed.store(true, Relaxed);
        // SAFETY: the caller's promise is the callee's.
        unsafe { self.ranges.release_span(block) };
    }

    fn give_back(&self, lane: &Lane, patience: Patience) -> usize {
        // The device may seem idle and yet have work that the heap cannot see.
        if patience == Patience::None {
            return 0;
        }
        self.state.lock().owed = 0;
        self.free_idle(lane, 1, patience)
    }

    fn list(&self, spans: &mut Vec<Span>) {
        let copy = |state: &State, out: &mut Vec<_>| out.extend_from_slice(&state.segments);
        copy_out(&self.state, spans, |state| state.segments.len(), copy);
    }

    fn is_empty(&self) -> bool {
        self.state.lock().held == 0
    }

    /// Only after a new peak, so that a steady workload never gets here.
    fn tidy(&self, lane: &Lane) {
        let needed = lane.account.highest();
        let mut state = self.state.lock();
        let is_loose = state.held > needed + needed / 32 + SHARED_SEGMENT;
        if !(std::mem::take(&mut state.has_grown) && is_loose && self.tier == Tier::Large) {
            return;
        }
        drop(state);
        let Some(_alone) = lane.store.releasing.try_lock() else { return };
        lane.clear_shelf();
        let given = self.free_idle(lane, 2, Patience::IfIdle);
        let mut state = self.state.lock();
        state.owed = needed.saturating_sub(state.held).min(given);
    }

    fn as_segments(&self) -> Option<&SegmentCache> {
        Some(self)
    }
}
