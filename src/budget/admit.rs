//! Waiting for admission.

use super::{Budget, OverBudget, Reason, helper, warn_unless_global};
use crate::accounts::budgets::{Bell, Name, Stage, TREE, Until};
use crate::host::{self, hooks::WholeHeap};
use crate::records::Id;
use crate::sys;
use core::mem;
use core::pin::Pin;
use core::task::{Context, Poll};
use core::time::Duration;

/// A child that has applied, and how far it has got.
#[derive(Debug)]
pub(super) struct Application {
    child: Budget,
    stage: Stage,
    level: Id,
}

impl Application {
    pub(super) fn new(parent: &Budget, name: &Name, limit: usize) -> Self {
        warn_unless_global();
        host::limit::follow_container();
        let (id, stage, level) = TREE.apply(parent.id, name, limit, &WholeHeap);
        Self { child: Budget { id }, stage, level }
    }

    pub(super) fn is_queued(&self) -> bool {
        self.stage == Stage::Queued
    }

    /// A child that is still queued gives up.
    pub(super) fn finish(self) -> Result<Budget, OverBudget> {
        let reason = match self.stage {
            Stage::Admitted => return Ok(self.child),
            Stage::Queued => Reason::NoRoom,
            Stage::Refused => Reason::NeverFits,
        };
        Err(OverBudget::new(reason, self.level, self.child.limit()))
    }
}

#[derive(Debug)]
enum State {
    Unpolled { parent: Budget, name: Name, limit: usize },
    Applied(Application),
    Done,
}

/// The future of [`Budget::admit`].
#[derive(Debug)]
#[must_use = "it does not queue until it is polled"]
pub struct Admit {
    state: State,
    bell: Bell,
    /// By the clock of `sys::now`.
    deadline: Duration,
}

impl Admit {
    pub(super) fn new(parent: Budget, name: Name, limit: usize) -> Self {
        let state = State::Unpolled { parent, name, limit };
        Self { state, bell: Bell::default(), deadline: Duration::MAX }
    }

    /// Gives up with [`Reason::NoRoom`] after `patience`.
    #[cfg(feature = "tower")]
    pub(super) fn within(application: Application, patience: Duration) -> Self {
        let deadline = sys::now().saturating_add(patience);
        Self { state: State::Applied(application), bell: Bell::default(), deadline }
    }
}

impl Future for Admit {
    type Output = Result<Budget, OverBudget>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut application = match mem::replace(&mut self.state, State::Done) {
            State::Unpolled { parent, name, limit } => Application::new(&parent, &name, limit),
            State::Applied(application) => application,
            State::Done => panic!("`Admit` was polled after it had finished"),
        };
        if application.is_queued() {
            let until = Until::Turn(self.deadline);
            TREE.set_bell(&mut self.bell, context.waker(), until);
            (application.stage, application.level) =
                TREE.follow(application.child.id, &self.bell, &WholeHeap);
        }
        if application.is_queued() && sys::now() < self.deadline {
            self.state = State::Applied(application);
            helper::start();
            TREE.alert();
            return Poll::Pending;
        }
        let result = application.finish();
        TREE.drop_bell(&mut self.bell);
        Poll::Ready(result)
    }
}

impl Drop for Admit {
    fn drop(&mut self) {
        // The queue may ring the bell until the child has left it.
        self.state = State::Done;
        TREE.drop_bell(&mut self.bell);
    }
}
