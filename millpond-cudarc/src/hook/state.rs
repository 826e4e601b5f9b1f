//! Whether calls are served yet, and the test of whether they arrive at all.

use std::cell::Cell;
use std::sync::Once;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

const WAITING: u8 = 0;
const SERVING: u8 = 1;
const FORKED: u8 = 2;

// ORDERING: Relaxed throughout. No memory is reached through it. A thread that is handed a block
// comes after that block's allocation, and so after the store that made it `SERVING`.
static STATE: AtomicU8 = AtomicU8::new(WAITING);

thread_local! {
    static IS_PROBING: Cell<bool> = const { Cell::new(false) };
}

#[inline]
pub(super) fn is_serving() -> bool {
    STATE.load(Relaxed) == SERVING
}

/// In a forked child no lock may be taken, and the driver refuses every call anyway.
pub(super) fn is_forked() -> bool {
    STATE.load(Relaxed) == FORKED
}

pub(super) fn start_serving() {
    watch_for_fork();
    STATE.store(SERVING, Relaxed);
}

/// Call before the first lock is taken, once the driver has started.
pub(super) fn watch_for_fork() {
    extern "C" fn in_child() {
        STATE.store(FORKED, Relaxed);
    }
    static REGISTERED: Once = Once::new();
    // SAFETY: the handler only stores to an atomic.
    REGISTERED.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
}

/// Whether `call` reaches a hooked function, which then does nothing. Only before serving starts.
pub(super) fn arrives(call: impl FnOnce()) -> bool {
    IS_PROBING.set(true);
    call();
    !take_probe()
}

/// Whether the present call is only that of `arrives`.
pub(super) fn take_probe() -> bool {
    IS_PROBING.replace(false)
}
