//! Running a future inside a budget.

use super::{Budget, OverBudget, WhenOver, helper, warn_unless_global};
use crate::accounts::budgets::{Asker, Bell, TREE, Until};
use crate::host::hooks;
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

impl Watch {
    fn before_poll(&mut self) -> Result<(), OverBudget> {
        if !mem::replace(&mut self.has_begun, true) {
            warn_unless_global();
            TREE.begin_run(self.budget.id);
        }
        self.judge()
    }

    fn before_sleep(&mut self, waker: &Waker) -> Result<(), OverBudget> {
        TREE.set_bell(&mut self.bell, waker, Until::Overrun(self.budget.id));
        self.judge().inspect(|()| helper::start())
    }

    #[inline]
    fn judge(&mut self) -> Result<(), OverBudget> {
        self.budget.judge(Asker::Run).inspect_err(|_| self.has_failed = true)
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
        let running = future.as_mut().as_pin_mut().expect("`Run` was polled after it had finished");
        let id = watch.budget.id;
        let result = match watch.before_poll() {
            Ok(()) => match hooks::in_budget(id, WhenOver::Overdraw, || running.poll(context)) {
                Poll::Ready(output) => Ok(output),
                Poll::Pending => match watch.before_sleep(context.waker()) {
                    Ok(()) => return Poll::Pending,
                    Err(error) => Err(error),
                },
            },
            Err(error) => Err(error),
        };
        hooks::in_budget(id, WhenOver::Overdraw, || future.set(None));
        watch.end();
        Poll::Ready(result)
    }
}

impl<F> fmt::Debug for Run<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Run").field("budget", &self.watch.budget).finish_non_exhaustive()
    }
}
