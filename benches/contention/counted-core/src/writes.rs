//! The counts. Each thread keeps its own, in memory from the system allocator.

use std::panic::Location;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use allocator_api2::alloc::System;
use hashbrown::HashMap;
use rustc_hash::FxBuildHasher;

pub const MOST_THREADS: usize = 1024;
const CACHE_LINE: usize = 64;

/// What one thread did to one cache line.
#[derive(Clone, Copy)]
pub struct Writes {
    pub all: u64,
    /// Those that took a lock.
    pub locks: u64,
    /// The code that wrote last.
    pub place: &'static Location<'static>,
}

type ByLine = HashMap<usize, Writes, FxBuildHasher, System>;

/// Aligned, so that counting adds no contention of its own.
#[repr(align(128))]
struct Thread(Mutex<ByLine>);

// Relaxed throughout: the caller's spawns and joins order everything that is counted.
static IS_COUNTING: AtomicBool = AtomicBool::new(false);
static STARTED: AtomicUsize = AtomicUsize::new(0);
static THREADS: [Thread; MOST_THREADS] =
    [const { Thread(Mutex::new(HashMap::with_hasher_in(FxBuildHasher, System))) }; _];

thread_local! {
    static OWN: &'static Thread = &THREADS[STARTED.fetch_add(1, Relaxed)];
}

#[track_caller]
pub(crate) fn count(addr: usize, method: &str) {
    if IS_COUNTING.load(Relaxed) {
        let place = Location::caller();
        let mut lines = OWN.with(|own| own.0.lock().unwrap());
        let writes = lines.entry(addr / CACHE_LINE).or_insert(Writes { all: 0, locks: 0, place });
        writes.all += 1;
        writes.locks +=
            u64::from(method == "compare_exchange" && place.file().ends_with("lock.rs"));
        writes.place = place;
    }
}

/// Counts while `work` runs, and returns a line's number and its writes for each thread and line.
pub fn during(work: impl FnOnce()) -> Vec<(usize, Writes)> {
    IS_COUNTING.store(true, Relaxed);
    work();
    IS_COUNTING.store(false, Relaxed);
    THREADS.iter().flat_map(|thread| Vec::from_iter(thread.0.lock().unwrap().drain())).collect()
}
