//! Who has to fail when a budget is over.
//!
//! It is the budget's largest running child, and within that child the same again. A run that is
//! failing anyway comes before all others, since what it frees may be enough.
//!
//! # Progress
//!
//! Wait-free while no ancestor is over. Otherwise a scan of the records, under one lock, which those
//! who are plainly not the largest skip.

use super::record::{ONE_THREAD, Record, amount};
use super::{ROOT, Tree, Whole};
use crate::records::Id;
use crate::sys::sync::Ordering::Relaxed;
use core::cmp::Ordering;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Asker {
    Check,
    /// A run, which is failing from a verdict of `Over` until its `end_run`.
    Run,
    /// A round, on behalf of a pending run.
    Round,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Within,
    /// Something is over, but others fail first. That can change with no alert.
    Spared,
    /// It has to fail, for the limit of this budget: itself or an ancestor.
    Over(Id),
}

// ORDERING: Relaxed throughout. A verdict is about one moment. What matters is that nobody fails for
// memory that a failed run has freed or is freeing, and the lock sees to that.
// Model: `budgets::only_the_largest_fails`.
impl Record {
    #[inline]
    fn has_waiters(&self) -> bool {
        self.waiters.load(Relaxed) != 0
    }

    #[inline]
    fn looks_over(&self) -> bool {
        self.settled() > self.limit() || self.has_waiters()
    }

    fn has_runs(&self) -> bool {
        self.runs.load(Relaxed) != 0
    }

    /// A thread that is blocked at its own limit may stay so for good, and is not worth waiting for.
    fn is_running(&self) -> bool {
        self.has_runs() || (self.holders.load(Relaxed) >= ONE_THREAD && !self.has_waiters())
    }

    /// Whether others may go on because it is larger. One that is blocked further up frees nothing,
    /// so it shields them from its own wait, but not from an `excess`.
    fn shields_others(&self, excess: i64) -> bool {
        self.is_running() && (self.has_runs() || excess <= 0 || self.blocked.load(Relaxed) == 0)
    }

    fn is_doomed(&self) -> bool {
        self.has_runs() && (self.failing.load(Relaxed) != 0 || self.looks_over())
    }
}

impl Tree {
    #[inline]
    pub(crate) fn begin_run(&self, id: Id) {
        self.records.all.get(id).map(|record| record.runs.fetch_add(1, Relaxed));
    }

    /// `has_failed` if the run had a verdict of `Over`. Its future is gone by now.
    #[inline]
    pub(crate) fn end_run(&self, id: Id, has_failed: bool) {
        let Some(record) = self.records.all.get(id) else { return };
        let _judging = has_failed.then(|| self.judging.lock());
        record.runs.fetch_sub(1, Relaxed);
        if has_failed {
            record.failing.fetch_sub(1, Relaxed);
        }
    }

    /// The caller has a handle on the budget.
    #[inline]
    pub(crate) fn judge(&self, id: Id, asker: Asker, whole: &impl Whole) -> Verdict {
        let is_root_over = self.root.has_waiters() || whole.shortfall() != 0;
        match is_root_over || self.path(id).any(|(_, record)| record.looks_over()) {
            true => self.judge_each_level(id, asker, whole),
            false => Verdict::Within,
        }
    }

    #[cold]
    fn judge_each_level(&self, id: Id, asker: Asker, whole: &impl Whole) -> Verdict {
        for level in self.path(id).map(|(level, _)| level).chain([ROOT]) {
            let is_shielded = |excess| self.is_behind_last_victim(id, level, excess);
            if self.excess(level, whole).is_none_or(is_shielded) {
                continue;
            }
            let _judging = self.judging.lock();
            if self
                .excess(level, whole)
                .is_some_and(|excess| self.must_fail(id, asker, level, excess))
            {
                if asker == Asker::Run && id != ROOT {
                    self.get(id).failing.fetch_add(1, Relaxed);
                }
                return Verdict::Over(level);
            }
        }
        // The one that has to fail may be asleep, and nothing else tells it that the root is over.
        if asker != Asker::Round {
            self.alert();
        }
        Verdict::Spared
    }

    /// By how much a budget is over, if it is.
    fn excess(&self, id: Id, whole: &impl Whole) -> Option<i64> {
        let record = self.get(id);
        let excess = match id {
            ROOT => amount(whole.shortfall()),
            _ if record.looks_over() => amount(self.used(id)) - record.limit(),
            _ => 0,
        };
        (excess > 0 || record.has_waiters()).then_some(excess)
    }

    fn is_behind_last_victim(&self, id: Id, level: Id, excess: i64) -> bool {
        let victim = self.get(level).victim.load(Relaxed);
        self.get(victim).shields_others(excess)
            && self.is_within(victim, level)
            && !self.is_within(victim, id)
            && self.rank(victim, id).is_gt()
    }

    fn must_fail(&self, id: Id, asker: Asker, level: Id, excess: i64) -> bool {
        let record = self.get(id);
        if id == level && (asker == Asker::Check || !record.has_had_children.load(Relaxed)) {
            return true;
        }
        // A check from outside is about work that is over, or between its steps.
        let is_idle = asker == Asker::Check && !record.is_running();
        let contends = |&(other, record): &(Id, &Record)| {
            (other == id
                || record.shields_others(excess)
                || (is_idle && record.is_listed.load(Relaxed)))
                && other != level
                && self.is_within(other, level)
        };
        let contenders = self.records.all.iter().filter(contends).map(|(other, _)| other);
        let Some(victim) = contenders.max_by(|&one, &other| self.rank(one, other)) else {
            return true;
        };
        self.get(level).victim.store(victim, Relaxed);
        // A run goes on if stopping one of the runs inside it will do.
        let inner = self.get(victim);
        let is_enough = inner.is_doomed() || (inner.has_runs() && inner.settled() >= excess);
        victim == id || (self.is_within(victim, id) && (asker == Asker::Check || !is_enough))
    }

    /// The greater fails first. Two budgets compare by their ancestors just below where they part.
    fn rank(&self, one: Id, other: Id) -> Ordering {
        let depth = |id| self.get(id).depth.load(Relaxed) as usize;
        let level_with = |id, peer| self.path(id).skip(depth(id).saturating_sub(depth(peer)));
        let pairs = level_with(one, other).zip(level_with(other, one));
        let by_size = match pairs.take_while(|(left, right)| left.0 != right.0).last() {
            Some((left, right)) => (left.1.settled(), left.0).cmp(&(right.1.settled(), right.0)),
            None => depth(one).cmp(&depth(other)),
        };
        self.get(one).is_doomed().cmp(&self.get(other).is_doomed()).then(by_size)
    }
}
