//! What a thread is in the middle of, for when C's `malloc` is this heap.
//!
//! The C library and the heap then call each other, and each may be holding a lock as it does.

use core::cell::Cell;
use std::thread::LocalKey;

std::thread_local! {
    static IS_ASIDE: Cell<bool> = const { Cell::new(false) };
    static IS_SPAWNING_BARRED: Cell<bool> = const { Cell::new(false) };
}

/// Runs the heap's own `calls` into the C library. What they ask of `malloc` is served aside: it
/// does not start the heap, pass a hook, or wait at the limit.
#[inline]
pub(crate) fn aside<R>(calls: impl FnOnce() -> R) -> R {
    with_raised(&IS_ASIDE, calls)
}

#[inline]
#[allow(dead_code, reason = "only Linux has `malloc`")]
pub(crate) fn is_aside() -> bool {
    IS_ASIDE.get()
}

/// Runs C's `free`, which glibc calls while it holds a lock that `pthread_create` takes.
#[inline]
#[allow(dead_code, reason = "only Linux has `malloc`")]
pub(crate) fn without_spawning<R>(free: impl FnOnce() -> R) -> R {
    with_raised(&IS_SPAWNING_BARRED, free)
}

/// If not, a helper thread has to be started by a later call.
#[inline]
pub(crate) fn may_spawn() -> bool {
    !IS_SPAWNING_BARRED.get()
}

#[inline(always)]
fn with_raised<R>(flag: &'static LocalKey<Cell<bool>>, work: impl FnOnce() -> R) -> R {
    struct Restore<'a>(&'a Cell<bool>, bool);
    impl Drop for Restore<'_> {
        fn drop(&mut self) {
            store(self.0, self.1);
        }
    }
    // The compiler takes it that `malloc` reads none of our memory, and would drop a plain store.
    fn store(flag: &Cell<bool>, value: bool) {
        // SAFETY: a cell may be written through a shared reference.
        unsafe { flag.as_ptr().write_volatile(value) };
    }
    flag.with(|flag| {
        let _restore = Restore(flag, flag.get());
        store(flag, true);
        work()
    })
}
