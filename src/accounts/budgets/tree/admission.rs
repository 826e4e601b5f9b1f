//! Setting a child's limit aside, first come, first served.
//!
//! A child needs room at each *level*: its parent, and on upwards as far as the root or a budget that
//! is itself admitted. It takes them in that order, and queues at the first that has none or has a
//! queue, keeping what it has. A level's room is its capacity, less its use, less the part of each
//! admitted limit that is not in use.
//!
//! # Invariants
//!
//! 1. One lock guards every [`Seat`].
//! 2. A seated budget is in one list: a level's queue, or that of the admitted. A refused one is in
//!    none.
//!
//! # Progress
//!
//! Blocking, for a few steps at each level. Only when the sums cannot tell whether a child fits is
//! the list of the admitted walked.

use super::bells::{Bell, Round};
use super::record::amount;
use super::{Name, ROOT, Room, Tree, Whole};
use crate::records::Id;
use crate::sys::Guard;
use crate::sys::sync::Ordering::Relaxed;
use core::task::Waker;

/// How many wakers are gathered under the lock before it is let go to run them.
const BATCH: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Stage {
    Queued = 0,
    Admitted,
    /// The limit is more than a level could ever give.
    Refused,
}

#[derive(Clone, Copy)]
struct List {
    first: Id,
    last: Id,
}

/// A budget's part in admission, as a level and as a child.
#[derive(Clone, Copy)]
pub(super) struct Seat {
    /// The sum of the limits that are set aside at this level.
    reserved: u128,
    queue: List,
    set_aside: usize,
    stage: Stage,
    /// The level that it has reached. It has room there only if it is admitted.
    level: Id,
    before: Id,
    after: Id,
    bell: Id,
}

impl Seat {
    pub(super) const EMPTY: Self = Self {
        reserved: 0,
        queue: List { first: 0, last: 0 },
        set_aside: 0,
        stage: Stage::Queued,
        level: 0,
        before: 0,
        after: 0,
        bell: 0,
    };
}

pub(super) struct Admissions {
    admitted: List,
}

impl Admissions {
    pub(super) const EMPTY: Self = Self { admitted: List { first: 0, last: 0 } };
}

/// The seats, with their lock held.
struct Desk<'a, W> {
    tree: &'a Tree,
    whole: &'a W,
    admissions: Guard<'a, Admissions>,
}

// ORDERING: Relaxed throughout. The lock orders the seats, and a stale use is mended by a round.
// Models: `budgets::admit_against_*`.
impl<'a, W: Whole> Desk<'a, W> {
    fn seat(&self, id: Id) -> Seat {
        // SAFETY: the lock is held, and only `edit`, which takes `&mut self`, writes a seat.
        self.tree.get(id).seat.with_mut(|seat| unsafe { *seat })
    }

    fn edit(&mut self, id: Id, change: impl FnOnce(&mut Seat)) {
        // SAFETY: the lock is held, and `&mut self` makes this the only borrow of any seat.
        self.tree.get(id).seat.with_mut(|seat| change(unsafe { &mut *seat }));
    }

    fn linked(&mut self, list: List, id: Id) -> List {
        self.edit(id, |seat| (seat.before, seat.after) = (list.last, 0));
        if list.last != 0 {
            self.edit(list.last, |seat| seat.after = id);
        }
        List { first: if list.last == 0 { id } else { list.first }, last: id }
    }

    fn unlinked(&mut self, mut list: List, id: Id) -> List {
        let Seat { before, after, .. } = self.seat(id);
        match before {
            0 => list.first = after,
            _ => self.edit(before, |seat| seat.after = after),
        }
        match after {
            0 => list.last = before,
            _ => self.edit(after, |seat| seat.before = before),
        }
        list
    }

    fn change_queue(&mut self, level: Id, id: Id, change: fn(&mut Self, List, Id) -> List) {
        let queue = change(self, self.seat(level).queue, id);
        self.edit(level, |seat| seat.queue = queue);
        self.tree.get(level).has_queue.store(queue.first != 0, Relaxed);
    }

    /// Changes what a child has set aside, at each level where it has room.
    fn set_aside(&mut self, id: Id, bytes: usize) {
        let Seat { set_aside: old, stage, level: reached, .. } = self.seat(id);
        let has_passed = |&level: &Id| stage == Stage::Admitted || level != reached;
        for level in self.tree.levels_of(id).take_while(has_passed) {
            self.edit(level, |seat| seat.reserved = seat.reserved - old as u128 + bytes as u128);
        }
        self.edit(id, |seat| seat.set_aside = bytes);
    }

    /// How much more room a level needs for `wanted`. `None` if it could never have enough.
    fn lack(&self, level: Id, wanted: usize) -> Option<u128> {
        let Some(room) = self.tree.room(level, self.whole) else { return Some(0) };
        let (used, reserved) = (room.used as u128, self.seat(level).reserved);
        let spare = room.capacity.checked_sub(wanted)? as u128;
        if used.max(reserved) > spare {
            return Some(used.max(reserved) - spare);
        }
        // The sum counts twice whatever the admitted are using.
        let (mut lack, mut next) =
            ((used + reserved).saturating_sub(spare), self.admissions.admitted.first);
        while lack != 0 && next != 0 {
            let seat = self.seat(next);
            if self.tree.levels_of(next).any(|it| it == level) {
                let covered = self.tree.get(next).settled().clamp(0, amount(seat.set_aside));
                lack = lack.saturating_sub(covered as u128);
            }
            next = seat.after;
        }
        Some(lack)
    }

    /// Takes a child that is in no list through the levels from `levels`, or queues it. The first of
    /// them is known to have room if `is_cleared`.
    fn advance(&mut self, id: Id, from: Id, is_cleared: bool) -> Stage {
        let wanted = self.seat(id).set_aside;
        for level in self.tree.levels_of(id).skip_while(|&level| level != from) {
            self.edit(id, |seat| seat.level = level);
            let must_queue =
                || self.seat(level).queue.first != 0 || self.lack(level, wanted) != Some(0);
            if !(is_cleared && level == from) && must_queue() {
                self.change_queue(level, id, Self::linked);
                return Stage::Queued;
            }
            self.edit(level, |seat| seat.reserved += wanted as u128);
        }
        self.edit(id, |seat| seat.stage = Stage::Admitted);
        self.admissions.admitted = self.linked(self.admissions.admitted, id);
        self.tree.get(id).is_listed.store(true, Relaxed);
        Stage::Admitted
    }

    /// Moves the head of a level's queue on, or says what it lacks. That is zero with no queue.
    fn serve_head(&mut self, level: Id) -> Result<Option<Waker>, u128> {
        let id = Some(self.seat(level).queue.first).filter(|&id| id != 0).ok_or(0_u128)?;
        let lack = self.lack(level, self.seat(id).set_aside);
        if let Some(lack @ 1..) = lack {
            return Err(lack);
        }
        self.change_queue(level, id, Self::unlinked);
        if lack.is_none() {
            self.edit(id, |seat| seat.stage = Stage::Refused);
        } else if self.advance(id, level, true) == Stage::Queued {
            return Ok(None);
        }
        Ok(self.tree.take_waker(self.seat(id).bell))
    }

    /// Serves the queues of a budget and its ancestors, and lets the lock go. Returns what the head
    /// at the root lacks.
    fn serve(mut self, id: Id) -> u128 {
        let (tree, whole, mut lack) = (self.tree, self.whole, 0);
        let (mut wakers, mut count) = ([const { None }; BATCH], 0);
        let wake = |wakers: &mut [Option<Waker>]| {
            wakers.iter_mut().filter_map(Option::take).for_each(|waker| whole.wake(waker));
        };
        for level in tree.path(id).map(|(level, _)| level).chain([ROOT]) {
            lack = loop {
                match self.serve_head(level) {
                    Ok(waker) => (wakers[count], count) = (waker, count + 1),
                    Err(lack) => break lack,
                }
                if count == BATCH {
                    drop(self);
                    wake(&mut wakers);
                    (self, count) = (tree.desk(whole), 0);
                }
            };
        }
        drop(self);
        wake(&mut wakers[..count]);
        lack
    }
}

impl Tree {
    fn desk<'a, W>(&'a self, whole: &'a W) -> Desk<'a, W> {
        Desk { tree: self, whole, admissions: self.admissions.lock() }
    }

    fn levels_of(&self, child: Id) -> impl Iterator<Item = Id> {
        core::iter::successors(Some(self.get(child).parent()), |&level| {
            let record = self.get(level);
            (level != ROOT && !record.is_seated.load(Relaxed)).then(|| record.parent())
        })
    }

    /// `None` if the budget has no limit.
    pub(crate) fn room(&self, id: Id, whole: &impl Whole) -> Option<Room> {
        if id == ROOT {
            return whole.room();
        }
        let (capacity, used) = (self.limit(id), self.get(id).settled().max(0) as usize);
        (capacity != usize::MAX).then_some(Room { capacity, used })
    }

    /// Opens a child with one handle, and takes it as far as there is room. Returns it with its stage
    /// and level. Dropping the handle undoes this at any stage.
    pub(crate) fn apply(
        &self,
        parent: Id,
        name: &Name,
        limit: usize,
        whole: &impl Whole,
    ) -> (Id, Stage, Id) {
        let id = self.open_as(true, parent, name, limit, whole);
        let is_too_small =
            |&level: &Id| self.room(level, whole).is_some_and(|it| it.capacity < limit);
        let too_small = self.levels_of(id).find(is_too_small);
        let mut desk = self.desk(whole);
        let stage = too_small.map_or(Stage::Queued, |_| Stage::Refused);
        desk.edit(id, |seat| {
            *seat = Seat { set_aside: limit, stage, level: parent, ..Seat::EMPTY }
        });
        match too_small {
            Some(level) => (id, stage, level),
            None => (id, desk.advance(id, parent, false), desk.seat(id).level),
        }
    }

    /// The stage and level of a child that has applied. `bell` is rung when it leaves the queues, and
    /// must be kept until then, or until the child's handle has been dropped.
    pub(crate) fn follow(&self, id: Id, bell: &Bell, whole: &impl Whole) -> (Stage, Id) {
        let mut desk = self.desk(whole);
        desk.edit(id, |seat| seat.bell = bell.0);
        (desk.seat(id).stage, desk.seat(id).level)
    }

    /// For a child that is closing, and so still has its handle on its parent.
    pub(super) fn unseat(&self, id: Id, whole: &impl Whole) {
        let mut desk = self.desk(whole);
        desk.set_aside(id, 0);
        match desk.seat(id).stage {
            Stage::Queued => desk.change_queue(desk.seat(id).level, id, Desk::unlinked),
            Stage::Admitted => {
                desk.admissions.admitted = desk.unlinked(desk.admissions.admitted, id)
            }
            Stage::Refused => {}
        }
        desk.serve(self.get(id).parent());
    }

    /// Follows a change of a budget's limit.
    pub(super) fn reseat(&self, id: Id, whole: &impl Whole) {
        let mut desk = self.desk(whole);
        if self.get(id).is_seated.load(Relaxed) {
            desk.set_aside(id, self.limit(id));
        }
        desk.serve(id);
    }

    /// Frees make room too, and tell nobody. A level may close meanwhile, which is harmless: serving
    /// any record is.
    pub(super) fn serve_all_queues(&self, whole: &impl Whole) -> Round {
        let mut round = Round::default();
        for (level, record) in self.records.all.iter().chain([(ROOT, &self.root)]) {
            if record.has_queue.load(Relaxed) {
                round.root_lacks = self.desk(whole).serve(level).try_into().unwrap_or(usize::MAX);
                round.is_unfinished = true;
            }
        }
        round
    }
}
