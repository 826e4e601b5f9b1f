//! A limit that is a share follows the container: its size, and what else is resident in it.
//!
//! No thread is kept for this. Whoever grows the heap or asks about it looks when a look is due.
//! Every atomic here is Relaxed: a stale figure only shifts a look.

use crate::host::HEAP;
use crate::settings::{self, Bounds, LimitOrigin, Share};
use crate::sys::sync::Ordering::Relaxed;
use crate::sys::sync::{AtomicU64, AtomicUsize};
use crate::sys::{self, Locked};
use core::time::Duration;

const LOOK_PERIOD: Duration = Duration::from_millis(100);
const FILES_PERIOD: Duration = Duration::from_secs(1);
/// Slow work, as on a host with thousands of mounts, is put off by this many times its cost.
const REST_PER_COST: u32 = 50;
const NEVER: u64 = u64::MAX;

struct Watch {
    origin: LimitOrigin,
    bounds: Bounds,
    next_files: Duration,
}

/// Only tried from inside the heap.
static WATCH: Locked<Watch> = Locked::new(Watch {
    origin: LimitOrigin::Code,
    bounds: Bounds::NONE,
    next_files: Duration::ZERO,
});
/// In milliseconds.
static NEXT_LOOK: AtomicU64 = AtomicU64::new(NEVER);
/// How much the heap may grow before it looks, whatever the time.
static GROWTH_STEP: AtomicUsize = AtomicUsize::new(0);
static GROWN: AtomicUsize = AtomicUsize::new(0);
/// What `memory.high` leaves of the soft threshold.
static SOFT_CAP: AtomicUsize = AtomicUsize::new(usize::MAX);

/// A twentieth is left for what the kernel charges, and for growth between two looks.
fn all_but_full(total: usize) -> usize {
    total - total / 20
}

/// Sets a limit that stays as it is.
pub(super) fn fix(limit: Option<usize>, origin: LimitOrigin) {
    let mut watch = WATCH.lock();
    watch.origin = origin;
    NEXT_LOOK.store(NEVER, Relaxed);
    SOFT_CAP.store(usize::MAX, Relaxed);
    HEAP.limited().set_crowding(0);
    HEAP.limited().set_limit(limit);
}

/// Part of the heap's start, so it does not allocate.
pub(super) fn follow_share(share: Share) {
    let mut watch = WATCH.lock();
    watch.read_files(share);
    match watch.origin {
        origin @ LimitOrigin::UnknownTotal { .. } => {
            sys::print_error(format_args!(
                "millpond: ignoring {origin}; use a size such as 256MiB"
            ));
        }
        _ => NEXT_LOOK.store(0, Relaxed),
    }
}

/// Where the limit came from, unless that is being changed.
pub(crate) fn origin() -> Option<LimitOrigin> {
    WATCH.try_lock().map(|watch| watch.origin)
}

pub(super) fn soft_cap() -> usize {
    SOFT_CAP.load(Relaxed)
}

/// Called before the limit is asked for `bytes` more.
pub(super) fn before_growth(bytes: usize) {
    if NEXT_LOOK.load(Relaxed) != NEVER
        && (GROWN.fetch_add(bytes, Relaxed).saturating_add(bytes) > GROWTH_STEP.load(Relaxed)
            || is_due())
    {
        look();
    }
}

/// Looks if it is time, and returns whether it did. It waits for no lock.
#[inline]
pub(super) fn look_if_due() -> bool {
    NEXT_LOOK.load(Relaxed) != NEVER && is_due() && look()
}

fn is_due() -> bool {
    sys::now().as_millis() as u64 >= NEXT_LOOK.load(Relaxed)
}

#[cold]
#[inline(never)]
fn look() -> bool {
    let Some(mut watch) = WATCH.try_lock() else { return false };
    let Some((share, _)) = watch.origin.share_and_total() else { return false };
    let now = sys::now();
    NEXT_LOOK.store((now + LOOK_PERIOD).as_millis() as u64, Relaxed);
    GROWN.store(0, Relaxed);
    if now >= watch.next_files {
        watch.read_files(share);
    }
    if let Some(((share, total), anonymous)) =
        watch.origin.share_and_total().zip(sys::anonymous_bytes())
    {
        let outside = anonymous.saturating_sub(HEAP.limited().held());
        let room = all_but_full(total).saturating_sub(outside);
        HEAP.limited().set_crowding(share.of(total).saturating_sub(room));
        watch.lower_soft_threshold(outside);
    }
    true
}

impl Watch {
    fn read_files(&mut self, share: Share) {
        let start = sys::now();
        // Files that cannot be read for the moment, as when descriptors run out, lift no limit.
        self.bounds = settings::container_bounds().unwrap_or(self.bounds);
        let (limit, origin) =
            settings::share_of_memory(share, self.bounds.total(), sys::physical_memory());
        self.origin = origin;
        HEAP.limited().set_limit(Some(limit));
        GROWTH_STEP.store(origin.share_and_total().map_or(0, |(_, total)| total / 64), Relaxed);
        self.lower_soft_threshold(0);
        self.next_files =
            start + FILES_PERIOD.max(REST_PER_COST * sys::now().saturating_sub(start));
    }

    /// Above `memory.high` the kernel stalls the process, so listeners should hear before that.
    fn lower_soft_threshold(&self, outside: usize) {
        let below = |high| Share::AUTO.of(high).min(all_but_full(high).saturating_sub(outside));
        SOFT_CAP.store(self.bounds.high.map_or(usize::MAX, below), Relaxed);
    }
}

pub(in crate::host) fn lock_for_fork() {
    WATCH.lock_for_fork();
}

pub(in crate::host) fn unlock_after_fork() {
    WATCH.unlock_after_fork();
}
