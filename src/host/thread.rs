//! The calling thread's cache.
//!
//! The thread-locals are plain cells with no destructor, so they work at any point of a thread's
//! life. The cache is given back by a pthread key's destructor, after those of `thread_local!`.

use super::heap::{Cache, Owned};
use super::{HEAP, process, switch, upkeep};
use core::cell::Cell;
use core::ffi::c_void;
use core::ptr;

/// Stands in for a missing cache. Its gate is closed, so the fast path needs no null check.
static NO_CACHE: Cache = Cache::new();

std::thread_local! {
    static CACHE: Cell<&'static Cache> = const { Cell::new(&NO_CACHE) };
    /// `CACHE`, unless the thread is diverted.
    static FAST_CACHE: Cell<&'static Cache> = const { Cell::new(&NO_CACHE) };
    static DIVERSIONS: Cell<usize> = const { Cell::new(0) };
    static CALLS_UNTIL_ATTACH: Cell<u8> = const { Cell::new(0) };
    /// The bytes in use that the cache had from its earlier owners.
    static INHERITED: Cell<isize> = const { Cell::new(0) };
    static HAS_EXITED: Cell<bool> = const { Cell::new(false) };
}

/// The cache for the fast path. If its gate is open, the calling thread is its owner.
#[inline(always)]
pub(crate) fn fast_cache() -> &'static Cache {
    FAST_CACHE.get()
}

/// Where this thread's [`fast_cache`] is kept, for a library that reaches it without the loader.
#[cfg(target_os = "linux")]
pub(crate) fn fast_cache_place() -> *const &'static Cache {
    FAST_CACHE.with(|cell| cell.as_ptr().cast_const())
}

/// Adds or takes away a reason to keep this thread off the fast path.
pub(super) fn divert(on: bool) {
    DIVERSIONS.set(if on { DIVERSIONS.get() + 1 } else { DIVERSIONS.get() - 1 });
    set_cache(CACHE.get());
}

fn set_cache(cache: &'static Cache) {
    CACHE.set(cache);
    FAST_CACHE.set(if DIVERSIONS.get() != 0 { &NO_CACHE } else { cache });
}

/// Whether a [`fast_cache`] is no thread's. Any other is the calling thread's own.
#[inline(always)]
pub(super) fn is_stand_in(cache: &Cache) -> bool {
    ptr::eq(cache, &NO_CACHE)
}

/// The thread's cache, if it has one already.
#[inline]
pub(super) fn existing() -> Option<Owned<'static>> {
    let cache = CACHE.get();
    // SAFETY: `attach` stored it for this thread, and `detach_at_exit` takes it out first.
    (!is_stand_in(cache)).then(|| unsafe { Owned::new(cache) })
}

/// The thread's cache. `None` after the thread's exit hook, or if there is no memory for one.
#[inline]
pub(super) fn own() -> Option<Owned<'static>> {
    existing().or_else(attach)
}

/// The bytes that this thread has allocated, less those that it has freed.
pub(super) fn net_bytes() -> Option<isize> {
    existing().map(|own| own.cache().bytes_in_use().wrapping_sub(INHERITED.get()))
}

#[cold]
fn attach() -> Option<Owned<'static>> {
    let exit_hook = process::start();
    if HAS_EXITED.get() {
        return None;
    }
    // A failure empties the heap's caches, which must not happen at every call.
    if let Some(calls) = CALLS_UNTIL_ATTACH.get().checked_sub(1) {
        CALLS_UNTIL_ATTACH.set(calls);
        return None;
    }
    let Some(own) = HEAP.attach() else {
        CALLS_UNTIL_ATTACH.set(u8::MAX);
        return None;
    };
    switch::set_gate_of(own.cache());
    #[cfg(feature = "profile")]
    own.cache().ring_alarms();
    INHERITED.set(own.cache().bytes_in_use());
    set_cache(own.cache());
    if let Some(hook) = exit_hook {
        hook.arm(ptr::from_ref(own.cache()).cast());
    }
    upkeep::count_thread(true);
    Some(own)
}

/// `armed` is the thread's cache, where the OS can pass it: macOS has wiped the thread-locals.
pub(super) extern "C" fn detach_at_exit(armed: *mut c_void) {
    HAS_EXITED.set(true);
    // glibc keeps a value that was armed too late for its thread, and passes it to the next thread
    // on the same stack.
    let armed = if cfg!(target_os = "linux") { ptr::null_mut() } else { armed };
    // SAFETY: `attach` armed the hook with this thread's cache, and it is called once for that.
    let armed = unsafe { armed.cast::<Cache>().as_ref().map(|cache| Owned::new(cache)) };
    if let Some(own) = armed.or_else(existing) {
        set_cache(&NO_CACHE);
        // SAFETY: the thread-local was the only lasting copy.
        unsafe { HEAP.detach(own) };
        upkeep::after_slow_call(None);
        upkeep::count_thread(false);
    }
}
