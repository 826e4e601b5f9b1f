//! The stretches of a thread's run that are being counted.
//!
//! # Invariants
//!
//! Scopes live on the thread's stack, and each is in the chain only while its frame is.

use super::Usage;
use crate::host::watch;
use core::cell::Cell;
use core::ptr;

struct Scope {
    usage: Cell<Usage>,
    /// The requests to let through before one is refused.
    until_refusal: Cell<Option<u64>>,
    outer: *const Scope,
}

std::thread_local! {
    static INNERMOST: Cell<*const Scope> = const { Cell::new(ptr::null()) };
}

/// Takes a scope out of the chain, on a panic too.
struct Leave<'a>(&'a Scope);

impl Drop for Leave<'_> {
    fn drop(&mut self) {
        INNERMOST.set(self.0.outer);
        if self.0.outer.is_null() {
            watch::watch_this_thread(false);
        }
    }
}

pub(super) fn run<R>(until_refusal: Option<u64>, work: impl FnOnce() -> R) -> (R, Usage) {
    let outer = INNERMOST.get();
    let scope = Scope { usage: Cell::default(), until_refusal: Cell::new(until_refusal), outer };
    if outer.is_null() {
        watch::watch_this_thread(true);
    }
    let leave = Leave(&scope);
    INNERMOST.set(&raw const scope);
    // The optimiser treats allocation as having no effect, and could move it out of the scope.
    let result = core::hint::black_box(core::hint::black_box(work)());
    drop(leave);
    (result, scope.usage.get())
}

fn for_each(mut visit: impl FnMut(&Scope)) {
    let mut next = INNERMOST.get();
    // SAFETY: by the invariant, a scope in the chain is in a frame of this thread below ours.
    while let Some(scope) = unsafe { next.as_ref() } {
        visit(scope);
        next = scope.outer;
    }
}

/// Counts a request towards each planned refusal, and says whether it is one of them.
pub(crate) fn refuses() -> bool {
    let mut refused = false;
    for_each(|scope| {
        // Refusing a panic its message would turn a failed assertion into an abort.
        if let Some(left) = scope.until_refusal.get().filter(|_| !std::thread::panicking()) {
            scope.until_refusal.set(left.checked_sub(1));
            refused |= left == 0;
        }
    });
    refused
}

/// `replaced` is the old size of a reallocated block.
pub(crate) fn note_request(replaced: Option<usize>, size: usize, was_served: bool) {
    if let Some(old_size) = replaced.filter(|_| was_served) {
        note_free(old_size);
    }
    update(|usage| {
        if was_served {
            usage.num_allocs += 1;
            usage.bytes_allocated = usage.bytes_allocated.saturating_add(size as u64);
            usage.net_bytes = usage.net_bytes.saturating_add_unsigned(size);
            usage.peak_bytes = usage.peak_bytes.max(usage.net_bytes.max(0).unsigned_abs());
        } else {
            usage.num_failures += 1;
        }
    });
}

pub(crate) fn note_free(size: usize) {
    update(|usage| {
        usage.num_frees += 1;
        usage.net_bytes = usage.net_bytes.saturating_sub_unsigned(size);
    });
}

fn update(change: impl Fn(&mut Usage)) {
    for_each(|scope| {
        let mut usage = scope.usage.get();
        change(&mut usage);
        scope.usage.set(usage);
    });
}
