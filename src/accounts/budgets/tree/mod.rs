//! The tree of budgets, as a value. This file has a budget's life, from opening to reuse.
//!
//! # Invariants
//!
//! 1. A budget is *open* while it has a handle, and an open child is a handle on its parent.
//! 2. A balance includes those of the descendants. A closed budget stays until its balance is zero,
//!    so a late credit finds its way up. Whoever makes it zero gives the record back.
//! 3. The root has no balance and counts no handles, since every thread would write them. The heap's
//!    own figures stand in, through [`Whole`].
//! 4. Frees are watched while any record is taken.
//! 5. Nothing is allocated, and no waker is run or dropped, under a lock or by a charge or a credit.
//!
//! # Progress
//!
//! A charge and a credit are lock-free. Opening and closing take only the record's own lock, unless
//! the budget is admitted.

mod admission;
mod alerts;
mod balance;
mod bells;
mod listing;
mod name;
mod record;
mod recycler;
mod tills;
mod verdict;
mod waiting;

pub(crate) use admission::Stage;
pub(crate) use bells::{Bell, Until};
pub(crate) use listing::{Listed, MOST_LISTED};
pub(crate) use name::Name;
pub(crate) use record::amount;
pub(crate) use recycler::Uncharged;
pub(crate) use tills::Visit;
pub(crate) use verdict::{Asker, Verdict};

use crate::records::Id;
use crate::sys::Locked;
use crate::sys::sync::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::sys::sync::{AtomicBool, Futex, const_fn};
use core::task::Waker;
use crossbeam_utils::CachePadded;
use record::{ONE_HANDLE, ONE_THREAD, OPEN, Record};
use recycler::Recycler;

pub(crate) const ROOT: Id = 0;
/// The least that a block is charged, if it is charged at all.
pub(crate) const PAGE: usize = 4 << 10;

/// How much a budget may give out, and how much is in use.
#[derive(Clone, Copy)]
pub(crate) struct Room {
    pub(crate) capacity: usize,
    pub(crate) used: usize,
}

/// The heap, which is the root budget. Only `wake` may allocate.
pub(crate) trait Whole {
    /// `None` if there is no limit.
    fn room(&self) -> Option<Room>;
    /// The bytes by which it is over, or zero.
    fn shortfall(&self) -> usize;
    /// Starts or stops reporting the blocks that are granted and freed.
    fn watch(&self, on: bool);
    /// Runs another's waker, which the calling thread's budget must not refuse or pay for.
    fn wake(&self, waker: Waker);
}

pub(crate) struct Tree {
    root: Record,
    records: Recycler<Record>,
    bells: Recycler<bells::Rope>,
    tills: tills::Tills,
    admissions: CachePadded<Locked<admission::Admissions>>,
    /// Held to choose who fails, and to say that a failure has begun or ended.
    judging: CachePadded<Locked<()>>,
    /// One while a round is due.
    alerts: CachePadded<Futex>,
    /// Held to change `is_watching`.
    switching: Locked<()>,
    is_watching: AtomicBool,
    /// Whether a thread of this process does the rounds.
    has_helper: AtomicBool,
}

impl Tree {
    const_fn! {
        pub(crate) fn new() -> Self {
            Self {
                root: Record::new(),
                records: Recycler::new(),
                bells: Recycler::new(),
                tills: tills::Tills::new(),
                admissions: CachePadded::new(Locked::new(admission::Admissions::EMPTY)),
                judging: CachePadded::new(Locked::new(())),
                alerts: CachePadded::new(Futex::new(0)),
                switching: Locked::new(()),
                is_watching: AtomicBool::new(false),
                has_helper: AtomicBool::new(false),
            }
        }
    }

    #[inline]
    fn get(&self, id: Id) -> &Record {
        self.records.all.get(id).unwrap_or(&self.root)
    }

    /// The budget and its ancestors, without the root. Each is left alone once it has been yielded,
    /// so it may be given back meanwhile.
    #[inline]
    fn path(&self, mut next: Id) -> impl Iterator<Item = (Id, &Record)> {
        core::iter::from_fn(move || {
            let record = self.records.all.get(next)?;
            Some((core::mem::replace(&mut next, record.parent()), record))
        })
    }

    fn is_within(&self, id: Id, ancestor: Id) -> bool {
        ancestor == ROOT || self.path(id).any(|(level, _)| level == ancestor)
    }

    /// A child that sets nothing aside, with one handle. The caller has a handle on `parent`.
    #[inline]
    pub(crate) fn open(&self, parent: Id, name: &Name, limit: usize, whole: &impl Whole) -> Id {
        self.open_as(false, parent, name, limit, whole)
    }

    #[inline]
    fn open_as(
        &self,
        seated: bool,
        parent: Id,
        name: &Name,
        limit: usize,
        whole: &impl Whole,
    ) -> Id {
        let ((id, record), above) = (self.records.take(), self.get(parent));
        // ORDERING: Relaxed. Other threads get the budget through a handle or a block.
        if !above.has_had_children.load(Relaxed) {
            above.has_had_children.store(true, Relaxed);
        }
        self.add_handle(parent);
        record.parent.store(parent, Relaxed);
        record.depth.store(above.depth.load(Relaxed) + 1, Relaxed);
        record.limit.store(limit, Relaxed);
        record.peak.store(0, Relaxed);
        record.holders.store(ONE_HANDLE, Relaxed);
        record.has_had_children.store(false, Relaxed);
        record.is_seated.store(seated, Relaxed);
        record.balance.store(OPEN as u64, Relaxed);
        *record.name.lock() = *name;
        record.is_listed.store(!seated, Relaxed);
        // ORDERING: Acquire pairs with the Release in `start_watching`. The name's lock orders this
        // with `stop_watching_if_empty`. Model: `budgets::an_open_budget_is_watched`.
        if !self.is_watching.load(Acquire) {
            self.start_watching(whole);
        }
        id
    }

    #[cold]
    fn start_watching(&self, whole: &impl Whole) {
        let _switching = self.switching.lock();
        if !self.is_watching.load(Relaxed) {
            whole.watch(true);
            // ORDERING: Release pairs with the Acquire in `open_as`, and publishes the watch.
            self.is_watching.store(true, Release);
        }
    }

    /// Stops the watch if every record is free. Returns how many there are to look at.
    pub(crate) fn stop_watching_if_empty(&self, whole: &impl Whole) -> usize {
        let records = || self.records.all.iter().map(|(_, record)| record);
        if records().all(Record::is_free)
            && let Some(_switching) = self.switching.try_lock()
            && self.is_watching.swap(false, Relaxed)
        {
            // An opening that has one of these locks before us is seen, and one after us sees this.
            let growth = self.records.growth.lock();
            let is_empty = records().all(|record| (record.name.lock(), record.is_free()).1);
            drop(growth);
            match is_empty {
                true => whole.watch(false),
                // ORDERING: Relaxed. As an exchange it passes on the Release of `start_watching`.
                false => _ = self.is_watching.swap(true, Relaxed),
            }
        }
        self.records.all.ids().len()
    }

    /// The caller has a handle already.
    #[inline]
    pub(crate) fn add_handle(&self, id: Id) {
        self.hold(id, ONE_HANDLE);
    }

    /// The last handle closes the budget, which may wake those who queue for its room.
    #[inline]
    pub(crate) fn drop_handle(&self, id: Id, whole: &impl Whole) {
        self.let_go(id, ONE_HANDLE, whole);
    }

    /// Notes that a thread is inside. It has a handle of its own, in case it never comes out.
    #[inline]
    pub(crate) fn enter(&self, id: Id) {
        self.hold(id, ONE_THREAD + ONE_HANDLE);
    }

    #[inline]
    pub(crate) fn leave(&self, id: Id, whole: &impl Whole) {
        self.let_go(id, ONE_THREAD + ONE_HANDLE, whole);
    }

    #[inline]
    fn hold(&self, id: Id, holders: u64) {
        // ORDERING: Relaxed. The caller's handle keeps the budget open.
        self.records.all.get(id).map(|record| record.holders.fetch_add(holders, Relaxed));
    }

    #[inline]
    fn let_go(&self, id: Id, mut holders: u64, whole: &impl Whole) {
        for (id, record) in self.path(id) {
            // ORDERING: Release, and Acquire for the last holder, so that every holder's writes come
            // before the record's next use. Model: `budgets::the_last_handle_closes`.
            if record.holders.fetch_sub(holders, AcqRel) != holders {
                return;
            }
            if record.is_seated.load(Relaxed) {
                self.unseat(id, whole);
            }
            // Until it has left the queue, another thread can admit it, which lists it.
            record.is_listed.store(false, Relaxed);
            self.add_to_balance(id, record, -OPEN);
            holders = ONE_HANDLE;
        }
    }

    pub(crate) fn name(&self, id: Id) -> Name {
        *self.get(id).name.lock()
    }

    /// Takes every lock, outermost first.
    pub(crate) fn lock_for_fork(&self) {
        self.switching.lock_for_fork();
        self.admissions.lock_for_fork();
        self.bells.growth.lock_for_fork();
        self.bells.all.iter().for_each(|(_, rope)| rope.sleeper.lock_for_fork());
        self.judging.lock_for_fork();
        self.records.growth.lock_for_fork();
        self.records.all.iter().for_each(|(_, record)| record.name.lock_for_fork());
    }

    pub(crate) fn unlock_after_fork(&self, in_child: bool) {
        for record in self.records.all.iter().map(|(_, record)| record).chain([&self.root]) {
            if in_child {
                // ORDERING: Relaxed. The waiters' threads are gone, and there is no other.
                record.waiters.store(0, Relaxed);
                record.blocked.store(0, Relaxed);
            }
            record.name.unlock_after_fork();
        }
        if in_child {
            self.dismiss_helper();
        }
        self.records.growth.unlock_after_fork();
        self.judging.unlock_after_fork();
        self.bells.all.iter().for_each(|(_, rope)| rope.sleeper.unlock_after_fork());
        self.bells.growth.unlock_after_fork();
        self.admissions.unlock_after_fork();
        self.switching.unlock_after_fork();
    }
}
