//! A lock that sleeps, allocates nothing, and can stay locked across a fork.
//!
//! # Progress
//!
//! Blocking: a thread that stalls with the lock holds up the others.

use crate::sys;
use crate::sys::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sys::sync::{AtomicUsize, Futex, SPINS, UnsafeCell, const_fn};
use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};

const FREE: u32 = 0;
const LOCKED: u32 = 1;
const LOCKED_WITH_SLEEPERS: u32 = 2;

/// Shares a value that needs `&mut`. Over a [`SourceMut`](crate::source::SourceMut) it is a
/// [`Source`](crate::source::Source).
///
/// The inner source runs under the lock, so put a [`Pool`](crate::layer::Pool) or a
/// [`Buffered`](crate::layer::Buffered) on top of a slow one. Those two are shareable as they are.
pub struct Locked<T> {
    state: Futex,
    /// The thread that holds the lock for a fork, while it is not using the value.
    lent_to: AtomicUsize,
    value: UnsafeCell<T>,
}

// SAFETY: the lock gives the value to one thread at a time.
unsafe impl<T: Send> Sync for Locked<T> {}

impl<T> Locked<T> {
    const_fn! {
        /// Puts `value` behind a lock.
        pub fn new(value: T) -> Self {
            Self { state: Futex::new(FREE), lent_to: AtomicUsize::new(0), value: UnsafeCell::new(value) }
        }
    }

    #[inline]
    pub(crate) fn lock(&self) -> Guard<'_, T> {
        let borrower = if self.try_acquire() { 0 } else { self.acquire_contended() };
        Guard { lock: self, borrower, value: PhantomData }
    }

    pub(crate) fn try_lock(&self) -> Option<Guard<'_, T>> {
        // ORDERING: Relaxed. Looking first keeps the line of a lock that is taken from moving.
        let is_ours = self.state.load(Relaxed) == FREE && self.try_acquire();
        is_ours.then(|| Guard { lock: self, borrower: 0, value: PhantomData })
    }

    #[inline]
    fn try_acquire(&self) -> bool {
        // ORDERING: Acquire pairs with the Release in `unlock`. Model: `locked::one_at_a_time`.
        self.state.compare_exchange(FREE, LOCKED, Acquire, Relaxed).is_ok()
    }

    /// Returns this thread's number if it already holds the lock for a fork, and otherwise zero.
    #[cold]
    fn acquire_contended(&self) -> usize {
        // ORDERING: Relaxed. A thread can find its own number only if it wrote it.
        let lent_to = self.lent_to.load(Relaxed);
        if lent_to != 0 && lent_to == sys::current_thread() {
            self.lent_to.store(0, Relaxed);
            return lent_to;
        }
        for _ in 0..SPINS {
            // ORDERING: Relaxed. Only a hint for when to try.
            if self.state.load(Relaxed) == FREE && self.try_acquire() {
                return 0;
            }
            core::hint::spin_loop();
        }
        // ORDERING: Acquire pairs with the Release in `unlock`.
        // Model: `locked::sleepers_are_all_woken`.
        while self.state.swap(LOCKED_WITH_SLEEPERS, Acquire) != FREE {
            self.state.wait(LOCKED_WITH_SLEEPERS, None);
        }
        0
    }

    #[inline]
    fn unlock(&self) {
        // ORDERING: Release pairs with both Acquires above, and hands over the value.
        if self.state.swap(FREE, Release) == LOCKED_WITH_SLEEPERS {
            self.state.wake_one();
        }
    }

    /// Shuts other threads out until `unlock_after_fork`, so that the child gets a whole value.
    /// This thread can still lock, because other libraries' fork handlers may allocate.
    pub(crate) fn lock_for_fork(&self) {
        core::mem::forget(self.lock());
        // ORDERING: Relaxed. See `acquire_contended`.
        self.lent_to.store(sys::current_thread(), Relaxed);
    }

    /// Undoes this thread's `lock_for_fork`, if there was one.
    pub(crate) fn unlock_after_fork(&self) {
        // ORDERING: Relaxed. See `acquire_contended`.
        if self.lent_to.load(Relaxed) == sys::current_thread() {
            self.lent_to.store(0, Relaxed);
            self.unlock();
        }
    }
}

pub(crate) struct Guard<'a, T> {
    lock: &'a Locked<T>,
    borrower: usize,
    value: PhantomData<*mut T>,
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: only one guard exists at a time, and the borrow ends before it does.
        self.lock.value.with_mut(|value| unsafe { &*value })
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`, and `&mut self` makes this borrow the only one.
        self.lock.value.with_mut(|value| unsafe { &mut *value })
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if self.borrower == 0 {
            self.lock.unlock();
        } else {
            // ORDERING: Relaxed. See `acquire_contended`.
            self.lock.lent_to.store(self.borrower, Relaxed);
        }
    }
}
