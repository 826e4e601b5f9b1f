//! `Pool`, `Limited`, `Buffered`, `Retry` and the listeners.

use crate::check::explore;
use crate::check::memory::{Memory, PAGE};
use crate::check::threads::{both, now};
use crate::layer::{Buffered, Limited, Pool, Retry};
use crate::source::{Block, Host, Request, Source};
use crate::sys::sync::Futex;
use crate::sys::sync::Ordering::Relaxed;
use core::time::Duration;
use std::sync::Arc;

pub(super) const FOR_EVER: Duration = Duration::from_secs(1);

/// A source, and the memory at the bottom of it.
pub(super) struct User<'a, S>(pub(super) &'a S, pub(super) &'a Memory);

impl<S: Source<Space = Host>> User<'_, S> {
    pub(super) fn try_take(&self, size: usize) -> Option<Block<Host>> {
        let block = self.0.allocate(Request::new(size)).ok()?;
        self.1.begin_use(block.addr.get(), block.size);
        Some(block)
    }

    pub(super) fn take(&self, size: usize) -> Block<Host> {
        self.try_take(size).expect("the request is refused")
    }

    pub(super) fn give(&self, block: Block<Host>) {
        self.1.end_use(block.addr.get(), block.size);
        // SAFETY: `end_use` has checked that the block is live.
        unsafe { self.0.release(block) };
    }
}

pub(super) fn pool_hands_over_within_its_cap() {
    explore(3, || {
        let memory = Memory::new();
        let pool = Pool::new(&memory, "model", PAGE);
        let user = User(&pool, &memory);
        user.give(user.take(PAGE));
        let cycle = || user.give(user.take(PAGE));
        both(cycle, cycle);
        assert_eq!(memory.committed(), pool.cached_bytes());
        assert!(pool.flush() <= PAGE && memory.committed() == 0);
    });
}

pub(super) fn pool_flush_against_use() {
    explore(3, || {
        let memory = Memory::new();
        let pool = Pool::new(&memory, "model", 2 * PAGE);
        let user = User(&pool, &memory);
        let [first, second] = [(); 2].map(|()| user.take(PAGE));
        user.give(first);
        let (_, kept) = both(|| pool.flush(), || (user.give(second), user.take(PAGE)).1);
        pool.flush();
        assert_eq!((memory.committed(), pool.cached_bytes()), (kept.size, 0));
    });
}

pub(super) fn a_race_never_passes_the_limit() {
    explore(3, || {
        let memory = Memory::new();
        let limited = Limited::new(&memory, Some(2 * PAGE));
        let user = User(&limited, &memory);
        let first = user.take(PAGE);
        let (small, large) =
            both(|| user.try_take(PAGE), || (user.give(first), user.try_take(2 * PAGE)).1);
        assert!(small.is_some() != large.is_some());
        assert!(memory.peak() <= 2 * PAGE && limited.held() == memory.committed());
    });
}

/// `Memory` fails if a page that is in use is purged, or a purged one is used.
pub(super) fn purge_against_reuse() {
    explore(3, || {
        let memory = Memory::paged();
        let buffer =
            Buffered::new(Limited::new(&memory, None), PAGE / 2).with_segment_size(|_, _| 3 * PAGE);
        let user = User(&buffer, &memory);
        let (_pins_the_segment, freed) = (user.take(PAGE / 2), user.take(2 * PAGE));
        user.give(freed);
        both(|| buffer.flush(), || user.give(user.take(PAGE)));
        buffer.flush();
        assert_eq!((memory.committed(), buffer.inner().held()), (PAGE, PAGE));
    });
}

/// Two blocks share a page that is not committed yet.
pub(super) fn commit_against_commit() {
    explore(3, || {
        let memory = Memory::paged();
        let buffer = Buffered::new(&memory, PAGE / 2).with_segment_size(|_, _| 4 * PAGE);
        let user = User(&buffer, &memory);
        let first = user.take(PAGE);
        let (second, third) = both(|| user.take(PAGE / 2), || user.take(PAGE / 2));
        [first, second, third].into_iter().for_each(|block| user.give(block));
        buffer.flush();
        assert_eq!(memory.committed(), 0);
    });
}

/// No time passes, so the waiter never needed its periodic look.
pub(super) fn waiter_against_release() {
    explore(4, || {
        let memory = Memory::new();
        let retry = Retry::new(Limited::new(&memory, Some(PAGE)), FOR_EVER);
        let user = User(&retry, &memory);
        let only = user.take(PAGE);
        both(|| user.give(only), || user.take(PAGE));
        assert_eq!((now(), retry.waiting_bytes()), (Duration::ZERO, 0));
    });
}

/// `waiting::a_free_races_a_new_head` goes deeper, from a queue that has already formed.
pub(super) fn two_waiters_against_one_release() {
    explore(1, || {
        let memory = Memory::new();
        let retry = Retry::new(Limited::new(&memory, Some(2 * PAGE)), FOR_EVER);
        let user = User(&retry, &memory);
        let all = user.take(2 * PAGE);
        both(|| user.take(PAGE), || both(|| user.take(PAGE), || user.give(all)));
        assert_eq!(now(), Duration::ZERO);
    });
}

/// A lost message would leave every thread asleep. The listeners' thread also has to end.
pub(super) fn a_listener_is_always_told() {
    explore(3, || {
        let memory = Memory::new();
        let retry = Retry::new(Limited::new(&memory, Some(PAGE)), FOR_EVER);
        let heard = Arc::new(Futex::new(0));
        let told = Arc::clone(&heard);
        let guard = retry.on_pressure(move |wanted| {
            told.store(wanted as u32, Relaxed);
            told.wake_one();
        });
        User(&retry, &memory).take(PAGE);
        heard.wait(0, None);
        drop(guard);
    });
}

models![
    pool_hands_over_within_its_cap,
    pool_flush_against_use,
    a_race_never_passes_the_limit,
    purge_against_reuse,
    commit_against_commit,
    waiter_against_release,
    two_waiters_against_one_release,
    a_listener_is_always_told,
];
