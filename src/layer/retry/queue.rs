//! The requests that wait, in order of arrival. Each one's record is on its own stack.
//!
//! # Invariants
//!
//! 1. A record is linked only while its [`Place`] exists. Other threads reach it only under the
//!    lock, which its owner takes to leave.
//! 2. The head misses no free. The first waiter announces the queue, fences, and then tries. A
//!    releaser frees, fences, and then looks for the queue. So the try sees the memory, or the
//!    releaser rings the bell. A head that leaves wakes the next, which tries before it sleeps.
//!
//! # Progress
//!
//! Nothing else is locked under the lock. A releaser never takes it.

use super::claim::{Claim, OPEN};
use crate::sys;
use crate::sys::Locked;
use crate::sys::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sys::sync::{AtomicBool, AtomicUsize, Futex, const_fn, heavy_fence, light_fence};
use core::cell::Cell;
use core::ptr;
use core::time::Duration;
use crossbeam_utils::CachePadded;

pub(super) struct Queue {
    // ORDERING: these are Relaxed throughout. The fences order `bytes`, and the rest are hints.
    /// The sum of the requests. Zero only if there is none.
    bytes: AtomicUsize,
    /// The use up to which later requests may go.
    ceiling: AtomicUsize,
    /// How much has to be freed for the waiters, as the head last found.
    shortfall: AtomicUsize,
    /// The head's thread, once that knows. What its own failed try gives back is no news to it.
    head_thread: AtomicUsize,
    is_forking: AtomicBool,
    /// One if memory was freed since the head last looked.
    bell: CachePadded<Futex>,
    line: Locked<Line>,
}

struct Line {
    first: *const Waiter,
    last: *const Waiter,
    bytes: u128,
    /// The process whose threads these are.
    process: u32,
    /// Advanced when a fork leaves the records behind.
    epoch: u32,
    claim: Option<Claim>,
    last_refused: Option<Refused>,
}

// SAFETY: by the first invariant, whichever thread has the lock may use the records.
unsafe impl Send for Line {}

struct Refused {
    thread: usize,
    growth: usize,
    at: Duration,
}

pub(super) struct Waiter {
    size: usize,
    growth: usize,
    is_urgent: bool,
    thread: usize,
    /// One if it should look again. Written only under the lock, which orders it.
    nudged: Futex,
    // The cells are used only under the lock.
    has_failed: Cell<bool>,
    must_give_up: Cell<bool>,
    earlier: Cell<*const Waiter>,
    later: Cell<*const Waiter>,
}

impl Waiter {
    pub(super) fn new(size: usize, growth: usize, is_urgent: bool, has_failed: bool) -> Self {
        Self {
            size: size.max(1),
            growth,
            is_urgent,
            thread: sys::current_thread(),
            nudged: Futex::new(0),
            has_failed: Cell::new(has_failed),
            must_give_up: Cell::new(false),
            earlier: Cell::new(ptr::null()),
            later: Cell::new(ptr::null()),
        }
    }

    fn nudge(&self) {
        if self.nudged.swap(1, Relaxed) == 0 {
            self.nudged.wake_one();
        }
    }
}

impl Line {
    const EMPTY: Self = Self {
        first: ptr::null(),
        last: ptr::null(),
        bytes: 0,
        process: 0,
        epoch: 0,
        claim: None,
        last_refused: None,
    };

    fn iter(&self) -> impl Iterator<Item = &Waiter> {
        // SAFETY: linked records are alive, and stay so while the line is borrowed.
        core::iter::successors(unsafe { self.first.as_ref() }, |it| unsafe {
            it.later.get().as_ref()
        })
    }
}

impl Queue {
    const_fn! {
        pub(super) fn new() -> Self {
            Self {
                bytes: AtomicUsize::new(0),
                ceiling: AtomicUsize::new(OPEN),
                shortfall: AtomicUsize::new(0),
                head_thread: AtomicUsize::new(0),
                is_forking: AtomicBool::new(false),
                bell: CachePadded::new(Futex::new(0)),
                line: Locked::new(Line::EMPTY),
            }
        }
    }

    #[inline]
    pub(super) fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    pub(super) fn shortfall(&self) -> usize {
        self.shortfall.load(Relaxed)
    }

    /// A fork stops the head, and other libraries' fork handlers may allocate meanwhile.
    pub(super) fn ceiling(&self) -> usize {
        if self.is_forking.load(Relaxed) { OPEN } else { self.ceiling.load(Relaxed) }
    }

    /// Called after memory was freed.
    #[inline]
    pub(super) fn note_free(&self) {
        // ORDERING: pairs with the heavy fence in `join`; see the second invariant.
        // Model: `layers::waiter_against_release`.
        light_fence();
        if self.bytes() != 0 {
            self.ring();
        }
    }

    #[cold]
    fn ring(&self) {
        // ORDERING: Release pairs with the Acquire in `Place::heard_bell`, so that a head which
        // silences the bell sees the freed memory. Model: `waiting::a_free_races_a_new_head`.
        if self.head_thread.load(Relaxed) != sys::current_thread()
            && self.bell.swap(1, Release) == 0
        {
            self.bell.wake_one();
        }
    }

    /// # Safety
    ///
    /// The record is in no queue, and the place is dropped rather than forgotten.
    pub(super) unsafe fn join<'a>(&'a self, waiter: &'a Waiter) -> Place<'a> {
        let (process, mut line) = (sys::process_id(), self.line.lock());
        // Only the host heap hears of a fork.
        if line.process != process {
            self.clear(&mut line);
            line.process = process;
        }
        let is_first = line.last.is_null();
        // SAFETY: linked records are alive while the lock is held.
        match unsafe { line.last.as_ref() } {
            Some(earlier) => earlier.later.set(waiter),
            None => line.first = waiter,
        }
        waiter.earlier.set(line.last);
        line.last = waiter;
        line.bytes += waiter.size as u128;
        self.publish_bytes(&line);
        let epoch = line.epoch;
        drop(line);
        if is_first {
            // ORDERING: pairs with the light fence in `note_free`. Where the OS has no such fence,
            // a free in this very instant is found by the head's next reclaim.
            heavy_fence();
        }
        Place { queue: self, waiter, epoch, is_served: false }
    }

    fn publish_bytes(&self, line: &Line) {
        self.bytes.store(usize::try_from(line.bytes).unwrap_or(usize::MAX), Relaxed);
    }

    fn forget_head(&self) {
        self.ceiling.store(OPEN, Relaxed);
        self.shortfall.store(0, Relaxed);
        self.head_thread.store(0, Relaxed);
    }

    fn clear(&self, line: &mut Line) {
        *line = Line { epoch: line.epoch.wrapping_add(1), ..Line::EMPTY };
        self.publish_bytes(line);
        self.forget_head();
    }

    pub(super) fn lock_for_fork(&self) {
        self.line.lock_for_fork();
        self.is_forking.store(true, Relaxed);
    }

    pub(super) fn unlock_after_fork(&self, in_child: bool) {
        if in_child {
            self.clear(&mut self.line.lock());
        }
        self.is_forking.store(false, Relaxed);
        self.line.unlock_after_fork();
    }
}

/// What a waiter finds when it wakes.
pub(super) struct Standpoint {
    pub(super) is_head: bool,
    pub(super) is_alone: bool,
    pub(super) was_nudged: bool,
    /// Another's time has run out, and this one's thread has grown the heap far more.
    pub(super) must_give_up: bool,
}

/// Which of those behind the head get a try.
#[derive(Clone, Copy)]
pub(super) enum Followers {
    All,
    Untried,
    /// If it is served, it wakes the next smallest.
    Smallest,
}

pub(super) struct Place<'a> {
    queue: &'a Queue,
    waiter: &'a Waiter,
    epoch: u32,
    pub(super) is_served: bool,
}

impl Place<'_> {
    pub(super) fn look(&self, has_failed: bool) -> Standpoint {
        let (line, waiter) = (self.queue.line.lock(), self.waiter);
        let is_head = ptr::eq(line.first, waiter);
        if is_head {
            self.queue.head_thread.store(waiter.thread, Relaxed);
        }
        waiter.has_failed.set(has_failed);
        Standpoint {
            is_head,
            is_alone: line.first == line.last,
            was_nudged: waiter.nudged.swap(0, Relaxed) != 0,
            must_give_up: waiter.must_give_up.get(),
        }
    }

    pub(super) fn sleep(&self, time: Duration) {
        self.waiter.nudged.wait(0, Some(time));
    }

    /// For the head, before a try: whether memory was freed since it last asked.
    pub(super) fn heard_bell(&self) -> bool {
        // ORDERING: Acquire pairs with the Release in `ring`.
        self.queue.bell.swap(0, Acquire) != 0
    }

    /// For the head.
    pub(super) fn sleep_until_bell(&self, time: Duration) {
        self.queue.bell.wait(0, Some(time));
    }

    /// For the head, once it has failed. Returns the ceiling, and whether that has risen.
    pub(super) fn renew_claim(&self, patience: Duration, in_use: usize) -> (usize, bool) {
        let (now, mut line) = (sys::now(), self.queue.line.lock());
        let claim = line.claim.get_or_insert_with(|| Claim::new(patience, in_use, now));
        let (ceiling, has_risen) = claim.renew(self.waiter.size, in_use, now);
        self.queue.ceiling.store(ceiling, Relaxed);
        (ceiling, has_risen)
    }

    /// For the head.
    pub(super) fn set_shortfall(&self, bytes: usize) {
        self.queue.shortfall.store(bytes, Relaxed);
    }

    /// For the head: wakes those of `which` whose request is at most `room`.
    pub(super) fn let_try(&self, which: Followers, room: usize) {
        nudge_followers(&self.queue.line.lock(), which, room);
    }

    /// For a waiter whose time has run out: whether another goes first, so that this one should
    /// wait for `grace` more. One that has a far larger part of `in_use` is refused
    /// now. A request that has not failed never is: it may fit, and a refusal can be an abort.
    pub(super) fn is_spared(&self, now: Duration, grace: Duration, in_use: usize) -> bool {
        let (mut line, own) = (self.queue.line.lock(), self.waiter);
        own.has_failed.set(true);
        let may_yet_free = |it: &Refused| {
            it.thread != own.thread && it.growth > own.growth && now < it.at.saturating_add(grace)
        };
        if line.last_refused.as_ref().is_some_and(may_yet_free) {
            return true;
        }
        let greater = line.iter().filter(|it| it.has_failed.get() && it.growth > own.growth);
        let greatest = greater.max_by_key(|it| it.growth).unwrap_or(own);
        let refused = Refused { thread: greatest.thread, growth: greatest.growth, at: now };
        let is_spared = !ptr::eq(greatest, own);
        if is_spared {
            if greatest.growth <= own.growth.saturating_mul(2).clamp(in_use / 128, in_use / 2) {
                return true;
            }
            greatest.must_give_up.set(true);
            greatest.nudge();
            if ptr::eq(greatest, line.first) {
                self.queue.ring();
            }
        }
        line.last_refused = Some(refused);
        is_spared
    }
}

fn nudge_followers(line: &Line, which: Followers, room: usize) {
    let fitting = line.iter().skip(1).filter(|it| it.is_urgent || it.size <= room);
    match which {
        Followers::All => fitting.for_each(Waiter::nudge),
        Followers::Untried => fitting.filter(|it| !it.has_failed.get()).for_each(Waiter::nudge),
        Followers::Smallest => {
            let asleep = fitting.filter(|it| it.nudged.load(Relaxed) == 0);
            asleep.min_by_key(|it| (!it.is_urgent, it.size)).inspect(|it| it.nudge());
        }
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let (queue, waiter, mut line) = (self.queue, self.waiter, self.queue.line.lock());
        // A signal handler may have forked while this thread waited.
        if line.epoch != self.epoch {
            return;
        }
        // SAFETY: linked records are alive while the lock is held.
        let [earlier, later] =
            [&waiter.earlier, &waiter.later].map(|it| unsafe { it.get().as_ref() });
        match earlier {
            Some(earlier) => earlier.later.set(waiter.later.get()),
            None => line.first = waiter.later.get(),
        }
        match later {
            Some(later) => later.earlier.set(waiter.earlier.get()),
            None => line.last = waiter.earlier.get(),
        }
        line.bytes -= waiter.size as u128;
        queue.publish_bytes(&line);
        if earlier.is_none() {
            // Nobody is held back until the next head has failed, or a queue would never drain.
            queue.forget_head();
            let is_left_over = !self.is_served && later.is_some();
            line.claim = line.claim.take().filter(|_| is_left_over).map(Claim::left_over);
            later.inspect(|next| next.nudge());
        }
        if self.is_served && queue.ceiling() == OPEN {
            nudge_followers(&line, Followers::Smallest, OPEN);
        }
    }
}
