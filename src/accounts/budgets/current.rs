//! The budget that the calling thread is in, and what happens there at a limit.
//!
//! The thread-locals are plain cells with no destructor, so they work at any point of a thread's
//! life.

use super::tree::Visit;
use super::{Name, ROOT, TREE};
use crate::records::Id;
use core::cell::Cell;

/// What happens to an allocation that would take a budget, or one of its ancestors, past its limit.
///
/// A thread that is panicking always overdraws, and a block can always shrink.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum WhenOver {
    /// It is served. [`check`](crate::budget::Budget::check) then fails, and
    /// [`run`](crate::budget::Budget::run) drops its future.
    #[default]
    Overdraw,
    /// It is refused at once, with no wait and no report.
    ///
    /// Most code aborts at a refusal, so put only a `try_reserve` under this.
    Refuse,
    /// It blocks, with no deadline, until the budget has room or its limit is raised.
    Wait,
}

std::thread_local! {
    static VISIT: Cell<Visit> = const { Cell::new(Visit::to(ROOT)) };
    static WHEN_OVER: Cell<WhenOver> = const { Cell::new(WhenOver::Overdraw) };
}

#[inline(always)]
pub(crate) fn id() -> Id {
    VISIT.get().budget()
}

#[inline(always)]
pub(crate) fn when_over() -> WhenOver {
    WHEN_OVER.get()
}

/// The name of the thread's budget. `None` at the root. Safe inside an allocation.
pub(crate) fn name() -> Option<Name> {
    (id() != ROOT).then(|| TREE.name(id()))
}

/// Whether a request that the heap cannot serve is to fail with no wait and no report.
pub(crate) fn is_impatient() -> bool {
    when_over() != WhenOver::Overdraw && !std::thread::panicking()
}

/// Adds `bytes` to the thread's budget, which is not the root.
#[inline]
pub(crate) fn post(bytes: i64) {
    VISIT.with(|cell| {
        let mut visit = cell.get();
        TREE.post(&mut visit, bytes);
        cell.set(visit);
    });
}

/// Moves the thread to another budget, and returns where it was. The caller has a handle on
/// `budget` until it moves the thread back.
#[inline]
pub(crate) fn replace(budget: Id, when_over: WhenOver) -> (Id, WhenOver) {
    let left = VISIT.replace(Visit::to(budget));
    TREE.end_visit(left);
    (left.budget(), WHEN_OVER.replace(when_over))
}
