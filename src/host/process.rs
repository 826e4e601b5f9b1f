//! Starting the heap, and carrying it across a fork.

use super::{HEAP, history, refusal, route, thread, upkeep, watch};
use crate::layer::Locked;
use crate::sys::sync::AtomicBool;
use crate::sys::sync::Ordering::Relaxed;
use crate::sys::{self, ExitHook};
use crate::{observe, settings};

/// A smaller heap keeps to small pages. By here their faults have cost several huge pages' time.
const DENSE_FROM: usize = 768 << 10;

static STARTING: Locked<()> = Locked::new(());
static STARTED: spin::Once<Option<ExitHook>> = spin::Once::new();

/// Applies the settings, once. Returns the hook that threads arm, if the OS had one to give.
#[inline]
pub(crate) fn start() -> Option<ExitHook> {
    STARTED.get().copied().unwrap_or_else(start_slowly)
}

#[cold]
fn start_slowly() -> Option<ExitHook> {
    // Both take locks of the C library, so they come before ours.
    watch_forks();
    sys::keep_library_loaded();
    // The lock makes latecomers sleep rather than spin, and keeps a fork out.
    let _starting = STARTING.lock();
    *STARTED.call_once(|| {
        let settings = settings::get();
        HEAP.retry().set_deadline(settings.retry);
        HEAP.retry().set_soft_percent(settings.soft_percent);
        if let Some((limit, origin)) = settings.limit.map(settings::host_limit) {
            HEAP.limited().set_limit(Some(limit));
            refusal::note_limit_origin(origin);
        }
        if settings.huge_pages && sys::memory::has_huge_pages() {
            HEAP.set_dense_from(DENSE_FROM);
        }
        HEAP.enter_process(None);
        sys::sync::prepare_heavy_fence();
        if settings.tracking {
            watch::TRACKER.start();
        }
        observe::start(settings);
        if route::is_bypassed() {
            return None;
        }
        watch::watch_slow_calls(false);
        ExitHook::new(thread::detach_at_exit)
    })
}

// Handlers that were registered first run last before a fork. Ours must be last: another
// library's handler may wait for a thread that is about to allocate.
sys::run_at_load!(watch_forks);

extern "C" fn watch_forks() {
    static WATCHING: AtomicBool = AtomicBool::new(false);
    // ORDERING: Relaxed. It only picks one caller.
    if !WATCHING.swap(true, Relaxed) {
        sys::at_fork(before_fork, after_fork_in_parent, after_fork_in_child);
    }
}

/// Takes every lock, outermost first. The lock-free parts need nothing: a thread that the fork
/// cuts off loses at most the slab or the batch that it had in hand.
extern "C" fn before_fork() {
    STARTING.hold_for_fork();
    HEAP.retry().hold_for_fork();
    watch::hold_for_fork();
    upkeep::hold_for_fork();
    history::TIMELINE.hold_for_fork();
    HEAP.hold_for_fork();
}

extern "C" fn after_fork_in_parent() {
    release_locks(false);
}

extern "C" fn after_fork_in_child() {
    HEAP.enter_process(thread::existing());
    release_locks(true);
}

fn release_locks(in_child: bool) {
    HEAP.release_after_fork();
    history::TIMELINE.release_after_fork();
    upkeep::release_after_fork(in_child);
    watch::release_after_fork();
    HEAP.retry().release_after_fork(in_child);
    STARTING.release_after_fork();
}
