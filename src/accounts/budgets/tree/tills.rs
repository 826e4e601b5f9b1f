//! Small sums that busy threads have not added to their budgets yet.
//!
//! Threads that share a budget, or an ancestor, would fight over its balance. So a thread that stays
//! in a budget for long takes a *till*, and lets charges and credits cancel out there. Readers add
//! the tills in, so they cost no accuracy. A till holds less the closer a limit is, and nothing
//! past it.
//!
//! # Progress
//!
//! Wait-free. A thread that finds no free till does without.

use super::super::LANES;
use super::Tree;
use super::recycler::lane;
use crate::records::Id;
use crate::sys::sync::Ordering::Relaxed;
use crate::sys::sync::{AtomicU64, array_of, const_fn};
use crossbeam_utils::CachePadded;

const MOST_IN_TILL: i64 = 32 << 10;
/// A till holds at most this part of the room that is left.
const PARTS_OF_ROOM: i64 = 16;
/// A visit with fewer postings than this is not worth a till.
const POSTINGS_BEFORE_TILL: u8 = 8;

/// Each has a budget's id above a signed sum, or is zero.
// ORDERING: Relaxed throughout. A till has one writer at a time, and is the whole message.
pub(super) struct Tills([CachePadded<AtomicU64>; LANES]);

impl Tills {
    const_fn! {
        pub(super) fn new() -> Self {
            Self(array_of!(CachePadded::new(AtomicU64::new(0))))
        }
    }
}

/// One thread's stay in a budget, on which it has a handle.
#[derive(Clone, Copy)]
pub(crate) struct Visit {
    budget: Id,
    unsettled: i32,
    /// How far `unsettled` may go from zero. It is zero without a till.
    allowance: u16,
    till: Option<u8>,
    postings: u8,
}

impl Visit {
    pub(crate) const fn to(budget: Id) -> Self {
        Self { budget, unsettled: 0, allowance: 0, till: None, postings: 0 }
    }

    #[inline(always)]
    pub(crate) fn budget(self) -> Id {
        self.budget
    }

    #[inline]
    fn as_till(self) -> u64 {
        u64::from(self.budget) << 32 | u64::from(self.unsettled as u32)
    }
}

impl Tree {
    /// Adds `bytes` to the budget that is being visited.
    #[inline]
    pub(crate) fn post(&self, visit: &mut Visit, bytes: i64) {
        let sum = i64::from(visit.unsettled) + bytes;
        let fits = sum.abs() <= visit.allowance.into();
        visit.unsettled = if fits { sum as i32 } else { 0 };
        if let Some(till) = visit.till {
            self.tills.0[usize::from(till) % LANES].store(visit.as_till(), Relaxed);
        }
        if !fits {
            let room = self.shift(visit.budget, sum);
            visit.postings = visit.postings.wrapping_add(1);
            if visit.till.is_none() && visit.postings == POSTINGS_BEFORE_TILL {
                visit.till = self.take_till(*visit);
            }
            if visit.till.is_some() {
                visit.allowance = (room / PARTS_OF_ROOM).clamp(0, MOST_IN_TILL) as u16;
            }
        }
    }

    fn take_till(&self, visit: Visit) -> Option<u8> {
        let mut indices = (lane()..).take(LANES.min(8)).map(|index| index % LANES);
        let take = |&index: &usize| {
            self.tills.0[index].compare_exchange(0, visit.as_till(), Relaxed, Relaxed).is_ok()
        };
        indices.find(take).map(|index| index as u8)
    }

    #[inline]
    pub(crate) fn end_visit(&self, visit: Visit) {
        if let Some(till) = visit.till {
            self.tills.0[usize::from(till) % LANES].store(0, Relaxed);
            self.shift(visit.budget, visit.unsettled.into());
        }
    }

    /// What the tills hold for a budget and its descendants.
    pub(super) fn unsettled(&self, id: Id) -> i64 {
        let tills = self.tills.0.iter().map(|till| till.load(Relaxed));
        let counts = |&till: &u64| till as i32 != 0 && self.is_within((till >> 32) as Id, id);
        tills.filter(counts).map(|till| i64::from(till as i32)).sum()
    }
}
