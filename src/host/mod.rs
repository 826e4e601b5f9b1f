//! The global allocator: one [`Heap`] over OS pages, and the statics and threads around it.

mod bypass;
mod density;
mod geometry;
mod global_alloc;
mod heap;
pub(crate) mod history;
mod homes;
mod os_pages;
mod pooled;
pub(crate) mod process;
mod purger;
mod refusal;
mod report;
mod route;
mod slow;
mod thread;
mod upkeep;
pub(crate) mod watch;

#[cfg(feature = "profile")]
pub(crate) use heap::unlikely;
pub use report::HostReport;
pub(crate) use report::RowSize;

use crate::layer::{Limited, PressureGuard, Tracker};
use crate::settings::LimitOrigin;
use crate::stats::{Pressure, Stats};
use crate::sys;
use core::alloc::Layout;
use core::time::Duration;
use heap::Heap;
use os_pages::OsPages;

static HEAP: Heap<OsPages> = Heap::new(
    Limited::new(OsPages::new(), None).counting_records().with_standing(refusal::standing),
    os_pages::segment_size,
    || sys::has_other_threads(purger::is_running().into()),
);

/// What an allocation has to hold.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Call {
    Plain,
    Zeroed,
}

/// The allocator for host memory. Every value of this type is the same heap.
///
/// ```
/// #[global_allocator]
/// static HEAP: millpond::HostHeap = millpond::HostHeap;
///
/// # fn main() {
/// let data = std::hint::black_box(vec![0u8; 1 << 20]);
/// assert!(HEAP.stats().bytes_in_use >= data.len());
/// # }
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct HostHeap;

impl HostHeap {
    /// The counters, summed over all threads. Takes no memory, and waits for nobody.
    pub fn stats(&self) -> Stats {
        process::start();
        history::note();
        HEAP.stats()
    }

    /// Sets the counts to zero, and brings the peaks down to the present.
    pub fn reset_stats(&self) {
        HEAP.reset_stats(thread::existing());
    }

    /// Gives all free memory back to the OS, that of sleeping threads too. Returns the bytes.
    pub fn trim(&self) -> usize {
        process::start();
        history::note();
        let given = HEAP.trim(thread::existing());
        history::note();
        given
    }

    /// Caps the bytes held, or with `None` lifts the cap. Replaces `MILLPOND_LIMIT`.
    ///
    /// A limit below what is in use frees nothing that is live. The heap then cannot grow until
    /// enough has been freed.
    pub fn set_limit(&self, limit: Option<usize>) {
        process::start();
        refusal::note_limit_origin(LimitOrigin::Code);
        HEAP.limited().set_limit(limit);
        if limit.is_some_and(|limit| HEAP.limited().held() > limit) {
            self.trim();
        }
        history::note();
        HEAP.retry().wake_waiters();
        HEAP.retry().watch_use();
    }

    /// Sets how long a request waits for memory before it is refused. Replaces `MILLPOND_RETRY`.
    pub fn set_retry(&self, deadline: Duration) {
        process::start();
        HEAP.retry().set_deadline(deadline);
    }

    /// How close the heap is to its limit. Cheap enough to call for each request of a server.
    pub fn pressure(&self) -> Pressure {
        upkeep::pressure()
    }

    /// Calls `listener` with the bytes wanted, whenever a request waits or use rises past the
    /// soft threshold, until the guard is dropped.
    ///
    /// Listeners run one after another on a thread of their own, never inside an allocation. From
    /// the first call on, the last 1/64 of the limit, up to 4 MiB, is kept for what they allocate.
    pub fn on_pressure(&self, listener: impl Fn(usize) + Send + Sync + 'static) -> PressureGuard {
        process::start();
        HEAP.limited().keep_reserve();
        let guard = HEAP.retry().on_pressure(listener);
        HEAP.retry().watch_use();
        guard
    }

    /// What is in use and what is cached now, by size class. Prints as a table.
    pub fn report(&self) -> HostReport {
        process::start();
        HostReport::take()
    }

    /// The bytes that a block of this layout gets, and counts for in the stats.
    pub fn granted_size(&self, layout: Layout) -> usize {
        process::start();
        route::granted_size(layout.size(), layout.align()).unwrap_or(layout.size())
    }

    /// The record of every block. While it is on, each call takes its lock.
    pub fn tracker(&self) -> &'static Tracker {
        process::start();
        &watch::TRACKER
    }
}
