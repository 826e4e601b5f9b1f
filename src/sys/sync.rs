//! Atomics, waits and cells. `loom-tests` supplies the same names over loom's primitives.

use super::os::threads;
use core::ops::Deref;
use core::time::Duration;

#[cfg(target_has_atomic = "64")]
pub(crate) use core::sync::atomic::AtomicU64;
pub(crate) use core::sync::atomic::{
    AtomicBool, AtomicIsize, AtomicPtr, AtomicU8, AtomicU16, AtomicU32, AtomicUsize, Ordering,
    fence,
};
#[cfg(not(target_has_atomic = "64"))]
pub(crate) use portable_atomic::AtomicU64;

/// How often a thread looks at a held lock before it sleeps.
pub(crate) const SPINS: u32 = 200;

/// Declares a function `const`, except under loom, where nothing is.
macro_rules! const_fn {
    ($(#[$attribute:meta])* $visibility:vis fn $($rest:tt)*) => {
        $(#[$attribute])* $visibility const fn $($rest)*
    };
}

/// An array of the inferred length whose elements are each made by one expression.
macro_rules! array_of {
    ($element:expr) => {
        [const { $element }; _]
    };
}

/// Under loom, whose threads all run on one of the system's, it is loom's.
pub(crate) use std::thread_local as per_thread;
pub(crate) use {array_of, const_fn};

/// The frequent side of an asymmetric fence. It costs no instruction, and acts as a `SeqCst`
/// fence against a [`heavy_fence`] only.
#[inline(always)]
pub(crate) fn light_fence() {
    core::sync::atomic::compiler_fence(Ordering::SeqCst);
}

/// Makes every running thread of the process execute a fence. `false` if the OS cannot.
pub(crate) fn heavy_fence() -> bool {
    fence(Ordering::SeqCst);
    let fenced = threads::fence_all_threads();
    fence(Ordering::SeqCst);
    fenced
}

/// Does the set-up of [`heavy_fence`], which is slow once a process has several threads.
pub(crate) fn prepare_heavy_fence() {
    threads::register_for_fences();
}

/// An atomic word that threads can sleep on.
pub(crate) struct Futex(AtomicU32);

impl Futex {
    pub(crate) const fn new(value: u32) -> Self {
        Self(AtomicU32::new(value))
    }

    /// Sleeps if the word is `expected`, until a wake or the time-out. May return early.
    pub(crate) fn wait(&self, expected: u32, timeout: Option<Duration>) {
        threads::futex_wait(&self.0, expected, timeout);
    }

    pub(crate) fn wake_one(&self) {
        threads::futex_wake(&self.0, 1);
    }

    pub(crate) fn wake_all(&self) {
        threads::futex_wake(&self.0, i32::MAX);
    }
}

impl Deref for Futex {
    type Target = AtomicU32;

    fn deref(&self) -> &AtomicU32 {
        &self.0
    }
}

/// `core::cell::UnsafeCell` with the interface of loom's, which checks each access.
pub(crate) struct UnsafeCell<T>(core::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(core::cell::UnsafeCell::new(value))
    }

    #[inline(always)]
    pub(crate) fn with_mut<R>(&self, access: impl FnOnce(*mut T) -> R) -> R {
        access(self.0.get())
    }
}
