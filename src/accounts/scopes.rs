//! The stretches of a thread's run that are being counted.
//!
//! # Invariants
//!
//! Scopes live on the thread's stack, and each is in the chain only while its frame is.

use core::cell::Cell;
use core::{fmt, ptr};

/// What one thread asked of the heap inside [`measure`](crate::testing::measure).
///
/// A reallocation counts as a free of the old size and then an allocation of the new one.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(rename = "Usage")
)]
#[non_exhaustive]
pub struct Tally {
    /// Allocations served.
    pub num_allocs: u64,
    /// Blocks freed, whoever allocated them and whenever.
    pub num_frees: u64,
    /// Requests refused, by the heap or by [`fail_after`](crate::testing::fail_after).
    pub num_failures: u64,
    /// The sum of the sizes allocated.
    pub bytes_allocated: u64,
    /// Bytes allocated less bytes freed. Freeing older blocks can make it negative.
    pub net_bytes: isize,
    /// The highest that `net_bytes` has been.
    pub peak_bytes: usize,
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { num_allocs, num_frees, num_failures, bytes_allocated, net_bytes, peak_bytes } =
            self;
        write!(
            f,
            "allocations: {num_allocs}, frees: {num_frees}, failures: {num_failures}, \
             bytes allocated: {bytes_allocated}, net bytes: {net_bytes}, peak bytes: {peak_bytes}"
        )
    }
}

/// Prints under its public name.
impl fmt::Debug for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Usage")
            .field("num_allocs", &self.num_allocs)
            .field("num_frees", &self.num_frees)
            .field("num_failures", &self.num_failures)
            .field("bytes_allocated", &self.bytes_allocated)
            .field("net_bytes", &self.net_bytes)
            .field("peak_bytes", &self.peak_bytes)
            .finish()
    }
}

struct Scope {
    tally: Cell<Tally>,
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
    }
}

/// Runs `work` in a new scope. The caller has the thread's calls watched meanwhile.
pub(crate) fn run<R>(until_refusal: Option<u64>, work: impl FnOnce() -> R) -> (R, Tally) {
    let outer = INNERMOST.get();
    let scope = Scope { tally: Cell::default(), until_refusal: Cell::new(until_refusal), outer };
    let leave = Leave(&scope);
    INNERMOST.set(&raw const scope);
    // The optimiser treats allocation as having no effect, and could move it out of the scope.
    let result = core::hint::black_box(core::hint::black_box(work)());
    drop(leave);
    (result, scope.tally.get())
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
    update(|tally| {
        if was_served {
            tally.num_allocs += 1;
            tally.bytes_allocated = tally.bytes_allocated.saturating_add(size as u64);
            tally.net_bytes = tally.net_bytes.saturating_add_unsigned(size);
            tally.peak_bytes = tally.peak_bytes.max(tally.net_bytes.max(0).unsigned_abs());
        } else {
            tally.num_failures += 1;
        }
    });
}

pub(crate) fn note_free(size: usize) {
    update(|tally| {
        tally.num_frees += 1;
        tally.net_bytes = tally.net_bytes.saturating_sub_unsigned(size);
    });
}

fn update(change: impl Fn(&mut Tally)) {
    for_each(|scope| {
        let mut tally = scope.tally.get();
        change(&mut tally);
        scope.tally.set(tally);
    });
}
