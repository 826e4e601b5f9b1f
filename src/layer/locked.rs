//! A lock that sleeps, allocates nothing, and can be held across a fork.
//!
//! # Progress
//!
//! Blocking: a thread that stalls with the lock holds up the others.

use crate::source::{AllocError, Block, Request, Source, SourceMut};
use crate::sys;
use crate::sys::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sys::sync::{AtomicUsize, Futex, SPINS, UnsafeCell, const_fn};
use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};

const FREE: u32 = 0;
const HELD: u32 = 1;
const HELD_WITH_SLEEPERS: u32 = 2;

/// Shares a value that needs `&mut`. Over a [`SourceMut`] it is a [`Source`].
///
/// The inner source runs under the lock, so put a [`Pool`](super::Pool) or a
/// [`Buffered`](super::Buffered) on top of a slow one. Those two are shareable as they are.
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
        self.try_acquire().then(|| Guard { lock: self, borrower: 0, value: PhantomData })
    }

    #[inline]
    fn try_acquire(&self) -> bool {
        // ORDERING: Acquire pairs with the Release in `unlock`.
        self.state.compare_exchange(FREE, HELD, Acquire, Relaxed).is_ok()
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
        while self.state.swap(HELD_WITH_SLEEPERS, Acquire) != FREE {
            self.state.wait(HELD_WITH_SLEEPERS, None);
        }
        0
    }

    #[inline]
    fn unlock(&self) {
        // ORDERING: Release pairs with both Acquires above, and hands over the value.
        if self.state.swap(FREE, Release) == HELD_WITH_SLEEPERS {
            self.state.wake_one();
        }
    }

    /// Shuts other threads out until `release_after_fork`, so that the child gets a whole value.
    /// This thread can still lock, because other libraries' fork handlers may allocate.
    pub(crate) fn hold_for_fork(&self) {
        core::mem::forget(self.lock());
        // ORDERING: Relaxed. See `acquire_contended`.
        self.lent_to.store(sys::current_thread(), Relaxed);
    }

    /// Undoes this thread's `hold_for_fork`, if there was one.
    pub(crate) fn release_after_fork(&self) {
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

// SAFETY: every call goes unchanged to the inner source, whose contract is the same.
unsafe impl<S: SourceMut> Source for Locked<S> {
    type Space = S::Space;

    fn quantum(&self) -> usize {
        self.lock().quantum()
    }

    fn allocate(&self, request: Request) -> Result<Block<S::Space>, AllocError> {
        self.lock().allocate(request)
    }

    unsafe fn release(&self, block: Block<S::Space>) {
        // SAFETY: every live block of this source is one of the inner source.
        unsafe { self.lock().release(block) }
    }
}
