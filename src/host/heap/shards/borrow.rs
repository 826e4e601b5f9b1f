//! Finding memory for a shard: its own, another's, or new.
//!
//! A shard that has run out borrows before the heap grows, so that no shard strands memory. But two
//! threads that live off one shard slow each other down. So each byte that a shard borrows earns it
//! the right to grow by a fraction of a byte: a spike moves between threads at almost no cost in
//! memory, and a thread that borrows all the time soon has enough of its own. Threads that only take
//! turns would end up with a spike each, so that right lapses while much of the heap is free.

use super::{Shard, Shards};
use crate::host::geometry::{ALWAYS_DENSE_FROM, BORROWED_PER_GROWTH, DENSE_STEP};
use crate::source::{AllocError, Block, Host, Request, Source};
use crate::sys::sync::Ordering::Relaxed;
use crate::sys::sync::{AtomicUsize, const_fn};

/// How many shards are asked before the heap grows. All are, before a request fails.
const MOST_LENDERS: usize = 8;

// ORDERING: Relaxed throughout. Threads that race only choose less well.
pub(super) struct Debt {
    /// Bytes borrowed, less those that growth has used up.
    bytes: AtomicUsize,
    /// The shard that lent last, which is asked first.
    lender: AtomicUsize,
}

impl Debt {
    const_fn! {
        pub(super) fn new() -> Self {
            Self { bytes: AtomicUsize::new(0), lender: AtomicUsize::new(0) }
        }
    }
}

/// Between one and `most` blocks that lie side by side.
#[derive(Clone, Copy)]
pub(in crate::host::heap) struct Wanted<'a> {
    pub(in crate::host::heap) request: Request,
    pub(in crate::host::heap) most: usize,
    /// Whether new pages are to be dense. It is asked only when the heap has to grow.
    pub(in crate::host::heap) is_dense: &'a dyn Fn() -> bool,
}

/// Blocks, and the shard that they are from.
pub(super) type Obtained<'a, B> = (Block<Host>, &'a Shard<B>);

impl<B: Source> Shard<B> {
    /// Whether the shard has borrowed enough to grow by `bytes`, or by a huge page if `is_dense`.
    pub(in crate::host::heap) fn has_earned_growth(&self, bytes: usize, is_dense: bool) -> bool {
        self.debt.bytes.load(Relaxed) >= price_of_growth(bytes, is_dense)
    }

    /// Whether the shard may grow by a huge page to get `bytes` more. In a small shard an unused one
    /// would be much of its size, so it first has to fill half of it with small pages.
    pub(in crate::host::heap) fn is_ripe_for_dense(&self, bytes: usize) -> bool {
        let committed = self.buffered.committed_bytes();
        let is_half_full = (committed & (DENSE_STEP - 1)).saturating_add(bytes) >= DENSE_STEP / 2;
        let size = committed.saturating_add(bytes);
        size > ALWAYS_DENSE_FROM || (size > DENSE_STEP && is_half_full)
    }

    /// Uses up the right to grow for `request`, if the shard has earned it.
    fn spend_on_growth(&self, request: Request) -> bool {
        let price = price_of_growth(request.size(), request.is_dense());
        let rest = self.debt.bytes.load(Relaxed).checked_sub(price);
        rest.inspect(|&rest| self.debt.bytes.store(rest, Relaxed)).is_some()
    }

    pub(in crate::host::heap) fn note_borrowed(&self, bytes: usize) {
        self.debt.bytes.store(self.debt.bytes.load(Relaxed).saturating_add(bytes), Relaxed);
    }
}

fn price_of_growth(bytes: usize, is_dense: bool) -> usize {
    bytes.max(if is_dense { DENSE_STEP } else { 0 }).saturating_mul(BORROWED_PER_GROWTH)
}

impl<B: Source<Space = Host>> Shards<B> {
    /// Blocks from what a shard has committed.
    #[inline]
    pub(super) fn take_cached<'a>(
        &self,
        shard: &'a Shard<B>,
        wanted: Wanted<'_>,
    ) -> Option<Obtained<'a, B>> {
        self.empty_inbox(shard);
        Some((shard.buffered.take_committed(wanted.request, wanted.most)?, shard))
    }

    /// Blocks for a shard that has none committed: borrowed, or new.
    #[inline(never)]
    pub(super) fn borrow_or_grow<'a>(
        &'a self,
        own: &'a Shard<B>,
        wanted: Wanted<'_>,
    ) -> Result<Obtained<'a, B>, AllocError> {
        let is_dense = (wanted.is_dense)() && own.is_ripe_for_dense(wanted.request.size());
        let request = wanted.request.with_dense(is_dense);
        let may_grow = own.spend_on_growth(request) && !self.has_much_free();
        if !may_grow && let Some((block, lender)) = self.borrow(own, wanted) {
            own.note_borrowed(block.size);
            own.debt.lender.store(lender.number, Relaxed);
            return Ok((block, lender));
        }
        let grow =
            |shard: &'a Shard<B>| Ok((shard.buffered.allocate_run(request, wanted.most)?, shard));
        let error = match grow(own) {
            Err(error) if AllocError::is_temporary(error) => error,
            result => return result,
        };
        if let Some(found) = self.others(own).find_map(|other| self.take_cached(other, wanted)) {
            return Ok(found);
        }
        match self.with_help_of_others(own, request.size(), error, || grow(own)) {
            // Others may have addresses to spare, where the OS has none.
            Err(error @ AllocError::Exhausted { .. }) => {
                self.others(own).find_map(|other| grow(other).ok()).ok_or(error)
            }
            result => result,
        }
    }

    /// Whether more is free than a quarter of what is in use, and a little for each shard.
    fn has_much_free(&self) -> bool {
        let cached = self.cached_bytes();
        let in_use = self.limited.held().saturating_sub(cached);
        cached > in_use / 4 + self.iter().count() * DENSE_STEP / 4
    }

    fn borrow<'a>(&'a self, own: &'a Shard<B>, wanted: Wanted<'_>) -> Option<Obtained<'a, B>> {
        // In a large heap a lender keeps the rest of its newest huge page. Otherwise threads that
        // grow side by side would all crowd into whichever shard grew last.
        let least =
            wanted.request.size().saturating_add((self.limited.held() / 16).min(DENSE_STEP));
        let can_lend =
            |shard: &&Shard<B>| shard.number != own.number && shard.cached_bytes() >= least;
        let last = self.get(own.debt.lender.load(Relaxed)).filter(can_lend);
        last.and_then(|last| self.take_cached(last, wanted)).or_else(|| {
            let lenders = || self.others(own).filter(can_lend);
            let richest = lenders().max_by_key(|shard| shard.cached_bytes())?;
            // The richest may have only small holes.
            let rest = lenders().filter(|shard| shard.number != richest.number);
            let mut asked = [richest].into_iter().chain(rest).take(MOST_LENDERS);
            asked.find_map(|lender| self.take_cached(lender, wanted))
        })
    }

    /// Runs `attempt`, which needs about `size` bytes and has failed with `error`, again after the
    /// other shards have given back first enough, and then everything.
    #[cold]
    pub(super) fn with_help_of_others<T>(
        &self,
        own: &Shard<B>,
        size: usize,
        error: AllocError,
        mut attempt: impl FnMut() -> Result<T, AllocError>,
    ) -> Result<T, AllocError> {
        let mut result = Err(error);
        for is_last in [false, true] {
            let mut wanted = match result {
                Err(AllocError::OverLimit { requested, .. }) if !is_last => requested.max(size),
                Err(error) if error.is_temporary() => usize::MAX,
                _ => break,
            };
            let wants_all = wanted == usize::MAX;
            let mut has_asked = false;
            for other in self.others(own) {
                // One that shows nothing free may be in the middle of giving it back, and the
                // sweep waits for that.
                if wants_all || (wanted != 0 && other.cached_bytes() != 0) {
                    self.empty_inbox(other);
                    let given = other.buffered.give_back(wanted);
                    wanted = wanted.saturating_sub(if wants_all { 0 } else { given });
                }
                has_asked = true;
            }
            if !has_asked {
                break;
            }
            result = attempt();
        }
        result
    }
}
