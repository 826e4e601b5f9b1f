//! Pressure listeners, and the thread that runs them.
//!
//! Telling takes no memory and no lock, so an allocation can do it. The list is never locked
//! while a listener runs, so a listener may add or remove listeners.

use crate::sys;
use crate::sys::Locked;
use crate::sys::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sys::sync::{AtomicBool, AtomicU32, AtomicUsize, Futex};
use core::cell::Cell;
use core::ffi::c_void;
use core::{fmt, mem, ptr};
use once_cell::race::OnceBox;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

type Listener = Arc<dyn Fn(usize) + Send + Sync>;

std::thread_local! {
    static RUNS_LISTENERS: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn on_listener_thread() -> bool {
    RUNS_LISTENERS.get()
}

pub(super) struct Listeners(OnceBox<Arc<Hub>>);

struct Hub {
    list: Locked<List>,
    /// Advanced after `wanted` or `closed` is set.
    news: Futex,
    // ORDERING: the fields below are Relaxed throughout. `news` publishes the first two, and
    // the others are hints.
    wanted: AtomicUsize,
    closed: AtomicBool,
    count: AtomicUsize,
    /// The process in which the thread runs. A forked child starts its own when it needs one.
    running_in: AtomicU32,
}

#[derive(Default)]
struct List {
    /// In order of id.
    entries: Vec<(u64, Listener)>,
    last_id: u64,
}

impl Listeners {
    pub(super) const fn new() -> Self {
        Self(OnceBox::new())
    }

    #[inline]
    pub(super) fn exist(&self) -> bool {
        self.0.get().is_some_and(|hub| hub.count.load(Relaxed) != 0)
    }

    pub(super) fn add(&self, listener: impl Fn(usize) + Send + Sync + 'static) -> PressureGuard {
        let hub = self.0.get_or_init(|| Box::new(Arc::new(Hub::new())));
        let listener = Arc::new(listener);
        let mut list = hub.list.lock();
        list.last_id += 1;
        let id = list.last_id;
        list.entries.push((id, listener));
        hub.count.store(list.entries.len(), Relaxed);
        drop(list);
        hub.start_thread();
        PressureGuard { hub: Arc::clone(hub), id }
    }

    pub(super) fn tell(&self, wanted: usize) {
        if let Some(hub) = self.0.get() {
            hub.wanted.fetch_max(wanted, Relaxed);
            hub.announce();
            hub.start_thread();
        }
    }

    pub(super) fn lock_for_fork(&self) {
        self.0.get().inspect(|hub| hub.list.lock_for_fork());
    }

    pub(super) fn unlock_after_fork(&self) {
        self.0.get().inspect(|hub| hub.list.unlock_after_fork());
    }
}

impl Drop for Listeners {
    fn drop(&mut self) {
        if let Some(hub) = self.0.get() {
            hub.closed.store(true, Relaxed);
            hub.announce();
        }
    }
}

impl Hub {
    fn new() -> Self {
        Self {
            list: Locked::new(List::default()),
            news: Futex::new(0),
            wanted: AtomicUsize::new(0),
            closed: AtomicBool::new(false),
            count: AtomicUsize::new(0),
            running_in: AtomicU32::new(0),
        }
    }

    fn announce(&self) {
        // ORDERING: Release pairs with the Acquire in `serve`.
        self.news.fetch_add(1, Release);
        self.news.wake_one();
    }

    /// Does nothing if the thread runs. If it cannot start, the next call tries again.
    fn start_thread(self: &Arc<Self>) {
        extern "C" fn run(hub: *mut c_void) -> *mut c_void {
            RUNS_LISTENERS.set(true);
            // SAFETY: `start_thread` gave this thread one reference.
            unsafe { Arc::from_raw(hub.cast::<Hub>()) }.serve();
            ptr::null_mut()
        }
        let process = sys::process_id();
        if self.running_in.swap(process, Relaxed) == process {
            return;
        }
        let hub = Arc::into_raw(Arc::clone(self));
        // SAFETY: a `Hub` is shareable, and `run` takes over the reference.
        if !unsafe {
            sys::spawn(c"millpond-listen", sys::StackSize::Full, run, hub.cast_mut().cast())
        } {
            // SAFETY: no thread took the reference. It is not the last, so nothing is freed.
            drop(unsafe { Arc::from_raw(hub) });
            self.running_in.store(0, Relaxed);
        }
    }

    fn serve(&self) {
        loop {
            // ORDERING: Acquire pairs with the Release in `announce`.
            let seen = self.news.load(Acquire);
            if self.closed.load(Relaxed) {
                return;
            }
            match self.wanted.swap(0, Relaxed) {
                0 => self.news.wait(seen, None),
                wanted => self.call_each(wanted),
            }
        }
    }

    fn call_each(&self, wanted: usize) {
        let mut last_id = 0;
        loop {
            let next = self.list.lock().entries.iter().find(|(id, _)| *id > last_id).cloned();
            let Some((id, listener)) = next else { return };
            last_id = id;
            // The listener's own drop, and that of what it panics with, may panic too.
            let outcome = catch_unwind(AssertUnwindSafe(|| listener(wanted)));
            mem::forget(catch_unwind(AssertUnwindSafe(|| drop(outcome))));
            mem::forget(catch_unwind(AssertUnwindSafe(|| drop(listener))));
        }
    }
}

/// Keeps a pressure listener registered. A call that has begun may still finish after the drop.
///
/// To keep a listener for good, pass the guard to [`std::mem::forget`].
#[must_use = "the listener is removed when the guard is dropped"]
pub struct PressureGuard {
    hub: Arc<Hub>,
    id: u64,
}

impl Drop for PressureGuard {
    fn drop(&mut self) {
        let mut list = self.hub.list.lock();
        let position = list.entries.iter().position(|(id, _)| *id == self.id);
        let removed = position.map(|position| list.entries.remove(position));
        self.hub.count.store(list.entries.len(), Relaxed);
        // The listener's captures may do anything when they drop, so the lock goes first.
        drop(list);
        drop(removed);
    }
}

impl fmt::Debug for PressureGuard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PressureGuard").finish_non_exhaustive()
    }
}
