//! Count a test's allocations, cap them, or make one fail.
//!
//! Each function sees only the calling thread, so tests can run in parallel, and they nest in any
//! order. Sizes are the ones requested, so they do not change with the heap's size classes.
//!
//! ```
//! use millpond::testing::{assert_at_most, fail_after, measure};
//!
//! #[global_allocator]
//! static HEAP: millpond::HostHeap = millpond::HostHeap;
//!
//! # fn main() {
//! let (mut squares, usage) = measure(|| (0..100u32).map(|n| n * n).collect::<Vec<_>>());
//! assert_eq!((usage.num_allocs, usage.peak_bytes), (1, 400));
//!
//! assert_at_most(0, || squares.sort_unstable());
//! assert!(fail_after(0, || squares.try_reserve(1)).is_err());
//! # }
//! ```
//!
//! An optimised build may remove an allocation whose block is never used. Return the value from
//! the closure, or pass it to [`black_box`](core::hint::black_box).

pub use crate::accounts::scopes::Tally as Usage;

use crate::host::{self, run_in_scope};

/// The caps for [`assert_at_most`]. The default has none, and a number converts to a cap on
/// allocations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Budget {
    allocs: Option<u64>,
    bytes: Option<u64>,
    peak_bytes: Option<u64>,
}

impl Budget {
    /// Caps [`Usage::num_allocs`].
    pub const fn allocs(self, most: u64) -> Self {
        Self { allocs: Some(most), ..self }
    }

    /// Caps [`Usage::bytes_allocated`].
    pub const fn bytes(self, most: u64) -> Self {
        Self { bytes: Some(most), ..self }
    }

    /// Caps [`Usage::peak_bytes`].
    pub const fn peak_bytes(self, most: usize) -> Self {
        Self { peak_bytes: Some(most as u64), ..self }
    }
}

impl From<u64> for Budget {
    fn from(allocs: u64) -> Self {
        Self::default().allocs(allocs)
    }
}

/// Runs `work`, and counts exactly what this thread allocates and frees meanwhile.
///
/// # Panics
///
/// If [`HostHeap`](crate::HostHeap) is not the global allocator.
#[track_caller]
pub fn measure<R>(work: impl FnOnce() -> R) -> (R, Usage) {
    require_global("measure");
    run_in_scope(None, work)
}

/// Runs `work`, and checks that this thread stays within `budget`.
///
/// # Panics
///
/// With all the counts, if it does not. Also if [`HostHeap`](crate::HostHeap) is not the global
/// allocator.
#[track_caller]
pub fn assert_at_most<R>(budget: impl Into<Budget>, work: impl FnOnce() -> R) -> R {
    require_global("assert_at_most");
    let budget = budget.into();
    let (result, usage) = run_in_scope(None, work);
    let checks = [
        ("allocations", usage.num_allocs, budget.allocs),
        ("bytes allocated", usage.bytes_allocated, budget.bytes),
        ("peak bytes", usage.peak_bytes as u64, budget.peak_bytes),
    ];
    for (name, used, most) in checks {
        if let Some(most) = most.filter(|&most| used > most) {
            panic!("over budget: expected at most {most} {name}, but counted {used}\n{usage}");
        }
    }
    result
}

/// Runs `work`, lets `allocs` of this thread's requests through, and refuses the next one.
///
/// Later requests are served again, so the code under test can build its error. A refusal where
/// the code cannot take one, as in `Vec::push`, aborts the process. To learn whether `work` got as
/// far as the refusal, call this inside [`measure`] and read [`Usage::num_failures`]. The heap's
/// own [`Stats`](crate::Stats) do not count it.
///
/// # Panics
///
/// If [`HostHeap`](crate::HostHeap) is not the global allocator.
#[track_caller]
pub fn fail_after<R>(allocs: u64, work: impl FnOnce() -> R) -> R {
    require_global("fail_after");
    run_in_scope(Some(allocs), work).0
}

#[track_caller]
fn require_global(function: &str) {
    assert!(
        host::is_global(),
        "millpond::testing::{function} sees no allocation, because millpond is not this program's \
         global allocator. Add this to the test's crate:\n\n\
         #[global_allocator]\nstatic HEAP: millpond::HostHeap = millpond::HostHeap;\n"
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The unit tests run on the system allocator.
    #[test]
    fn each_function_says_when_millpond_is_not_the_global_allocator() {
        let calls: [(&str, fn()); 3] = [
            ("measure", || measure(|| ()).0),
            ("assert_at_most", || assert_at_most(0, || ())),
            ("fail_after", || fail_after(0, || ())),
        ];
        for (name, call) in calls {
            let message = std::panic::catch_unwind(call).unwrap_err().downcast::<String>().unwrap();
            assert!(message.contains(name) && message.contains("#[global_allocator]"), "{message}");
        }
    }
}
