//! The wakers of pending futures, and the rounds that run them.
//!
//! An allocator call must not run a waker, so it only raises an *alert*. A helper thread then does a
//! *round*: it wakes each future that has something to learn.
//!
//! # Invariants
//!
//! No overrun is missed. A future sets its bell and then asks for a verdict, and a round takes each
//! bell's lock after the alert. So the round sees the bell, or the future sees the charge.

use super::{Asker, Tree, Verdict, Whole};
use crate::records::{Id, Linked};
use crate::sys::sync::AtomicU32;
use crate::sys::{self, Locked, Zeroable};
use core::mem::{self, MaybeUninit};
use core::task::Waker;
use core::time::Duration;

/// What a future sleeps until.
#[derive(Clone, Copy)]
pub(crate) enum Until {
    /// It has to fail. It has a handle on this budget for as long as it has the bell.
    Overrun(Id),
    /// Its turn has come, or the clock of `sys::now` has reached this.
    Turn(Duration),
}

/// An `Option` whose zero bytes are known to be `None`.
pub(super) struct Sleeper {
    is_there: bool,
    value: MaybeUninit<(Waker, Until)>,
}

impl Default for Sleeper {
    fn default() -> Self {
        Self { is_there: false, value: MaybeUninit::zeroed() }
    }
}

impl Sleeper {
    fn get(&self) -> Option<&(Waker, Until)> {
        // SAFETY: `is_there` says that the value is set.
        self.is_there.then(|| unsafe { self.value.assume_init_ref() })
    }

    fn take(&mut self) -> Option<Waker> {
        // SAFETY: the value was set, and is not read again since the flag is cleared.
        mem::take(&mut self.is_there).then(|| unsafe { self.value.assume_init_read() }.0)
    }

    fn replace(&mut self, waker: Waker, until: Until) -> Option<Waker> {
        let old = self.take();
        *self = Self { is_there: true, value: MaybeUninit::new((waker, until)) };
        old
    }
}

#[repr(align(128))]
pub(super) struct Rope {
    link: AtomicU32,
    pub(super) sleeper: Locked<Sleeper>,
}

impl Default for Rope {
    fn default() -> Self {
        Self { link: AtomicU32::new(0), sleeper: Locked::new(Sleeper::default()) }
    }
}

// SAFETY: the default is all zeros.
unsafe impl Zeroable for Rope {}

impl Linked for Rope {
    fn link(&self) -> &AtomicU32 {
        &self.link
    }
}

/// One future's place for its waker. It has none until it is first set.
#[derive(Debug, Default)]
pub(crate) struct Bell(pub(super) Id);

/// What a round has left to do.
#[derive(Default)]
pub(crate) struct Round {
    /// Something may change with no alert, so another round is due soon.
    pub(crate) is_unfinished: bool,
    /// What the head of the root's queue lacks, or zero.
    pub(crate) root_lacks: usize,
}

impl Tree {
    /// `until` is the same at each call.
    #[inline]
    pub(crate) fn set_bell(&self, bell: &mut Bell, waker: &Waker, until: Until) {
        let rope = match self.bells.all.get(bell.0) {
            Some(rope) if rope.sleeper.lock().get().is_some_and(|it| it.0.will_wake(waker)) => {
                return;
            }
            Some(rope) => rope,
            None => {
                let (id, rope) = self.bells.take();
                bell.0 = id;
                rope
            }
        };
        let waker = waker.clone();
        let old = rope.sleeper.lock().replace(waker, until);
        drop(old);
    }

    #[inline]
    pub(crate) fn drop_bell(&self, bell: &mut Bell) {
        let id = mem::take(&mut bell.0);
        if let Some(rope) = self.bells.all.get(id) {
            let waker = rope.sleeper.lock().take();
            self.bells.give_back(id, rope);
            drop(waker);
        }
    }

    pub(super) fn take_waker(&self, bell: Id) -> Option<Waker> {
        self.bells.all.get(bell)?.sleeper.lock().take()
    }

    /// Every bell that has been set. One that is set later is set after the call.
    fn ropes(&self) -> impl Iterator<Item = &Rope> {
        (self.bells.growth.lock(), self.bells.all.iter()).1.map(|(_, rope)| rope)
    }

    pub(super) fn is_any_bell_set(&self) -> bool {
        self.ropes().any(|rope| rope.sleeper.lock().get().is_some())
    }

    /// Wakes the futures that have to fail, whose time is up, or whose turn has come.
    pub(crate) fn round(&self, whole: &impl Whole) -> Round {
        let (mut round, now) = (self.serve_all_queues(whole), sys::now());
        for rope in self.ropes() {
            let mut sleeper = rope.sleeper.lock();
            let is_due = sleeper.get().is_some_and(|&(_, until)| match until {
                Until::Turn(deadline) => deadline <= now,
                Until::Overrun(id) => {
                    let verdict = self.judge(id, Asker::Round, whole);
                    round.is_unfinished |= verdict == Verdict::Spared;
                    matches!(verdict, Verdict::Over(_))
                }
            });
            let waker = is_due.then(|| sleeper.take()).flatten();
            drop(sleeper);
            waker.into_iter().for_each(|waker| whole.wake(waker));
        }
        round
    }
}
