//! The heap's limit: setting it, who may pass it, and how close the heap is to it.

use super::heap::Victims;
use super::upkeep::{history, purger};
use super::{HEAP, start, thread};
use crate::layer::{PressureGuard, Standing, on_listener_thread};
use crate::settings::{self, LimitOrigin, Settings};
use crate::stats::{Pressure, Stats};
use crate::sys;
use crate::sys::sync::AtomicU64;
use crate::sys::sync::Ordering::Relaxed;
use core::cell::Cell;
use core::hint::black_box;
use core::time::Duration;

/// How far past the limit a panicking thread may go. Printing a backtrace with the C library's
/// debug information installed takes about 36 MB.
const PANIC_OVERDRAFT: usize = 64 << 20;
const PRESSURE_CHECK_MILLIS: u64 = 100;

/// Only ever tried, or held for one store.
static LIMIT_ORIGIN: spin::mutex::SpinMutex<LimitOrigin> =
    spin::mutex::SpinMutex::new(LimitOrigin::Code);
/// When `pressure` may next empty the threads' caches, in milliseconds.
static NEXT_PRESSURE_CHECK: AtomicU64 = AtomicU64::new(0);

/// Part of the heap's start, so it does not allocate.
pub(super) fn apply(settings: &Settings) {
    HEAP.retry().set_deadline(settings.retry);
    HEAP.retry().set_soft_percent(settings.soft_percent);
    if let Some((limit, origin)) = settings.limit.map(settings::host_limit) {
        HEAP.limited().set_limit(Some(limit));
        note_origin(origin);
    }
}

pub(crate) fn set(limit: Option<usize>) {
    start();
    note_origin(LimitOrigin::Code);
    HEAP.limited().set_limit(limit);
    if limit.is_some_and(|limit| HEAP.limited().held() > limit) {
        super::trim();
    }
    history::note();
    HEAP.retry().wake_waiters();
    HEAP.retry().watch_use();
}

pub(crate) fn set_retry(deadline: Duration) {
    start();
    HEAP.retry().set_deadline(deadline);
}

pub(crate) fn on_pressure(listener: impl Fn(usize) + Send + Sync + 'static) -> PressureGuard {
    start();
    HEAP.limited().keep_reserve();
    let guard = overdrawing(|| HEAP.retry().on_pressure(listener));
    HEAP.retry().watch_use();
    guard
}

/// The heap's counters, with what only the system knows.
pub(crate) fn stats() -> Stats {
    HEAP.stats()
}

/// Where the limit came from, unless that is being changed.
pub(crate) fn origin() -> Option<LimitOrigin> {
    LIMIT_ORIGIN.try_lock().map(|origin| *origin)
}

fn note_origin(origin: LimitOrigin) {
    if let Some(mut noted) = LIMIT_ORIGIN.try_lock() {
        *noted = origin;
    }
}

std::thread_local! {
    static IS_OVERDRAWING: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work` with this thread exempt from the limit and from the queue of waiters. It is for the
/// heap's own tools, which take little and are needed most when the heap is full.
pub(crate) fn overdrawing<R>(work: impl FnOnce() -> R) -> R {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_OVERDRAWING.set(self.0);
        }
    }
    let _restore = Restore(IS_OVERDRAWING.replace(true));
    // The compiler takes it that an allocation reads none of our memory, and could drop the store.
    black_box(black_box(work)())
}

pub(super) fn standing() -> Standing {
    if IS_OVERDRAWING.get() {
        Standing::Overdraft(usize::MAX)
    } else if std::thread::panicking() {
        Standing::Overdraft(PANIC_OVERDRAFT)
    } else if on_listener_thread() {
        Standing::Listener
    } else {
        Standing::Ordinary
    }
}

/// What threads keep looks like use, and a server that sheds load makes no request that would
/// reclaim it. So a `High` is checked against emptied caches every so often.
pub(crate) fn pressure() -> Pressure {
    let pressure = HEAP.retry().pressure();
    if pressure != Pressure::High {
        return pressure;
    }
    let (now, due) = (sys::now().as_millis() as u64, NEXT_PRESSURE_CHECK.load(Relaxed));
    let next = now + PRESSURE_CHECK_MILLIS;
    if now < due || NEXT_PRESSURE_CHECK.compare_exchange(due, next, Relaxed, Relaxed).is_err() {
        return pressure;
    }
    HEAP.reclaim(thread::existing(), Victims::All);
    purger::rouse();
    HEAP.retry().pressure()
}
