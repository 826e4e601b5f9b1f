//! The switch that weakens one ordering, and the record of those that models reach.
//!
//! An ordering is known by the place of its call, so one build serves for all of them.

use core::fmt;
use core::panic::Location;
use core::sync::atomic::Ordering::{self, AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::OnceLock;

/// The exit status of a process in which a model failed for a weakened ordering.
pub const CAUGHT: i32 = 3;

/// What can be taken from one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Acquire,
    Release,
    /// The second ordering of an exchange.
    AcquireOnFailure,
    Fence,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Site {
    pub line: u32,
    pub column: u32,
    pub part: Part,
    pub file: &'static str,
}

/// Prints as `src/records/stack.rs:44:26:Release`.
impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let file = self.file.rsplit("../").next().unwrap_or(self.file);
        write!(f, "{file}:{}:{}:{:?}", self.line, self.column, self.part)
    }
}

static WEAKENED: OnceLock<String> = OnceLock::new();

std::thread_local! {
    static REACHED: RefCell<BTreeSet<Site>> = RefCell::default();
    static WEAKENED_SITE: RefCell<Option<Site>> = RefCell::default();
}

/// Weakens the site that prints like this, for the rest of the process.
pub fn weaken(site: String) {
    WEAKENED.set(site).expect("one site is weakened at a time");
}

/// The sites that models on this thread have reached.
pub fn reached() -> Vec<Site> {
    REACHED.with_borrow(|sites| sites.iter().copied().collect())
}

pub(super) fn exit_if_weakened() {
    if WEAKENED.get().is_some() {
        std::process::exit(CAUGHT);
    }
}

/// Whether the caller's call has this part, or is the one to lose it.
#[track_caller]
pub(crate) fn keeps(part: Part) -> bool {
    let call = Location::caller();
    let site = Site { line: call.line(), column: call.column(), part, file: call.file() };
    if REACHED.with_borrow_mut(|sites| sites.insert(site))
        && WEAKENED.get().is_some_and(|name| *name == site.to_string())
    {
        WEAKENED_SITE.set(Some(site));
    }
    WEAKENED_SITE.with_borrow(|weakened| *weakened != Some(site))
}

#[track_caller]
pub(crate) fn weakened(ordering: Ordering) -> Ordering {
    assert!(ordering != SeqCst, "loom models SeqCst only in fences");
    let acquires = matches!(ordering, Acquire | AcqRel) && keeps(Part::Acquire);
    let releases = matches!(ordering, Release | AcqRel) && keeps(Part::Release);
    match (acquires, releases) {
        (true, true) => AcqRel,
        (true, false) => Acquire,
        (false, true) => Release,
        (false, false) => Relaxed,
    }
}

#[track_caller]
pub(crate) fn on_failure(ordering: Ordering) -> Ordering {
    if ordering == Relaxed || keeps(Part::AcquireOnFailure) { ordering } else { Relaxed }
}
