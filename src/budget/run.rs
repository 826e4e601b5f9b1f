//! Running a future inside a budget.

use super::{Budget, OverBudget, Reason, WhenOver, helper, warn_unless_global};
use crate::accounts::budgets::{Asker, Bell, TREE, Until};
use crate::host::hooks;
use crate::records::Id;
use core::pin::Pin;
use core::task::{Context, Poll, Waker};
use core::{fmt, mem};

/// The future of [`Budget::run`].
#[must_use = "futures do nothing unless they are polled"]
pub struct Run<F> {
    /// Pinned, and `None` at the end. It comes first, so that it has been dropped by the time that
    /// the run ends and lets others fail or be admitted.
    future: Option<F>,
    watch: Watch,
}

/// The part of a run that does not depend on its future.
struct Watch {
    budget: Budget,
    bell: Bell,
    has_begun: bool,
    has_failed: bool,
}

// An error here is only the id of the budget that is over, since an `OverBudget` is slow to move.
impl Watch {
    #[inline]
    fn before_poll(&mut self) -> Result<(), Id> {
        if !mem::replace(&mut self.has_begun, true) {
            warn_unless_global();
            TREE.begin_run(self.budget.id);
        }
        self.budget.judge(Asker::Run)
    }

    fn before_sleep(&mut self, waker: &Waker) -> Result<(), Id> {
        TREE.set_bell(&mut self.bell, waker, Until::Overrun(self.budget.id));
        self.budget.judge(Asker::Run).inspect(|()| helper::start())
    }

    #[cold]
    fn fail(&mut self, level: Id, drop_future: &mut dyn FnMut()) -> OverBudget {
        self.has_failed = true;
        let error = OverBudget::new(Reason::Overran, level, 0);
        hooks::in_budget(self.budget.id, WhenOver::Overdraw, drop_future);
        self.end();
        error
    }

    /// Lets go of the budget too, since a finished future may be kept for long.
    fn end(&mut self) {
        TREE.drop_bell(&mut self.bell);
        if mem::take(&mut self.has_begun) {
            TREE.end_run(self.budget.id, self.has_failed);
        }
        self.budget = Budget::root();
    }
}

impl Drop for Watch {
    #[inline]
    fn drop(&mut self) {
        if self.has_begun {
            self.end();
        }
    }
}

impl<F> Run<F> {
    pub(super) fn new(budget: Budget, future: F) -> Self {
        let watch = Watch { budget, bell: Bell::default(), has_begun: false, has_failed: false };
        Self { future: Some(future), watch }
    }
}

impl<F: Future> Future for Run<F> {
    type Output = Result<F::Output, OverBudget>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        // SAFETY: `future` is never moved: it is only polled, and dropped in place. `Run` has no
        // `Drop` of its own, and is `Unpin` only if the future is.
        let (mut future, watch) = unsafe {
            let Self { future, watch } = self.get_unchecked_mut();
            (Pin::new_unchecked(future), watch)
        };
        assert!(future.is_some(), "`Run` was polled after it had finished");
        let mut goes_on = watch.before_poll();
        if goes_on.is_ok() {
            let polled = hooks::in_budget(watch.budget.id, WhenOver::Overdraw, || {
                let polled =
                    future.as_mut().as_pin_mut().map_or(Poll::Pending, |it| it.poll(context));
                if polled.is_ready() {
                    future.set(None);
                }
                polled
            });
            if let Poll::Ready(output) = polled {
                watch.end();
                return Poll::Ready(Ok(output));
            }
            goes_on = watch.before_sleep(context.waker());
        }
        match goes_on {
            Ok(()) => Poll::Pending,
            Err(level) => Poll::Ready(Err(watch.fail(level, &mut || future.set(None)))),
        }
    }
}

impl<F> fmt::Debug for Run<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run").field("budget", &self.watch.budget).finish_non_exhaustive()
    }
}
