//! The calling thread's cache.
//!
//! The thread-locals are plain cells with no destructor, so they work at any point of a thread's
//! life. The cache is given back by a pthread key's destructor, after those of `thread_local!`.

use super::heap::{Cache, Owned};
use super::{HEAP, process, upkeep};
use core::cell::Cell;
use core::ffi::c_void;
use core::ptr;

/// Stands in for a missing cache. Its gate is closed, so the fast path needs no null check.
static NO_CACHE: Cache = Cache::new();

std::thread_local! {
    static CACHE: Cell<&'static Cache> = const { Cell::new(&NO_CACHE) };
    /// `CACHE`, unless the thread is diverted.
    static FAST_CACHE: Cell<&'static Cache> = const { Cell::new(&NO_CACHE) };
    static IS_DIVERTED: Cell<bool> = const { Cell::new(false) };
    static HAS_EXITED: Cell<bool> = const { Cell::new(false) };
}

/// The cache for the fast path. If its gate is open, the calling thread is its owner.
#[inline(always)]
pub(super) fn fast_cache() -> &'static Cache {
    FAST_CACHE.get()
}

/// Starts or stops keeping this thread off the fast path.
pub(super) fn divert(is_diverted: bool) {
    IS_DIVERTED.set(is_diverted);
    set_cache(CACHE.get());
}

fn set_cache(cache: &'static Cache) {
    CACHE.set(cache);
    FAST_CACHE.set(if IS_DIVERTED.get() { &NO_CACHE } else { cache });
}

/// The thread's cache, if it has one already.
#[inline]
pub(super) fn existing() -> Option<Owned<'static>> {
    let cache = CACHE.get();
    // SAFETY: `attach` stored it for this thread, and `detach_at_exit` takes it out first.
    (!ptr::eq(cache, &NO_CACHE)).then(|| unsafe { Owned::new(cache) })
}

/// The thread's cache. `None` after the thread's exit hook, or if there is no memory for one.
#[inline]
pub(super) fn own() -> Option<Owned<'static>> {
    existing().or_else(attach)
}

#[cold]
fn attach() -> Option<Owned<'static>> {
    let exit_hook = process::start();
    if HAS_EXITED.get() {
        return None;
    }
    let own = HEAP.attach()?;
    set_cache(own.cache());
    if let Some(hook) = exit_hook {
        hook.arm();
    }
    upkeep::note_thread();
    Some(own)
}

pub(super) extern "C" fn detach_at_exit(_: *mut c_void) {
    HAS_EXITED.set(true);
    if let Some(own) = existing() {
        set_cache(&NO_CACHE);
        // SAFETY: the thread-local was the only lasting copy.
        unsafe { HEAP.detach(own) };
        upkeep::tend();
    }
}
