//! What is kept for one budget.

use super::Name;
use super::admission::Seat;
use crate::records::{Id, Linked};
use crate::sys::sync::Ordering::Relaxed;
use crate::sys::sync::{
    AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Futex, UnsafeCell, const_fn,
};
use crate::sys::{Locked, Zeroable};

/// Part of a balance for as long as the budget has a handle. It also keeps the sum above zero while
/// a till holds a charge whose credit has arrived.
pub(super) const OPEN: i64 = 1 << 62;
pub(super) const ONE_HANDLE: u64 = 1;
pub(super) const ONE_THREAD: u64 = 1 << 40;

/// The fields that a charge needs come first.
#[repr(C, align(128))]
pub(super) struct Record {
    /// The bytes charged to it and its descendants, plus [`OPEN`]. Zero in a free record.
    pub(super) balance: AtomicU64,
    pub(super) limit: AtomicUsize,
    pub(super) peak: AtomicUsize,
    /// A credit that takes the use below this has a waiter to wake.
    pub(super) wake_below: AtomicUsize,
    /// Its handles, which include its children, and above them the threads that are in `enter`.
    pub(super) holders: AtomicU64,
    pub(super) parent: AtomicU32,
    /// How many ancestors it has, counting the root.
    pub(super) depth: AtomicU32,
    /// Futures that `run` has begun, and those of them that it is dropping for an overrun.
    pub(super) runs: AtomicU32,
    pub(super) failing: AtomicU32,
    /// Threads that are blocked at its limit.
    pub(super) waiters: AtomicU32,
    /// Threads inside it that are blocked, at whichever limit.
    pub(super) blocked: AtomicU32,
    /// Advanced when a waiter may have room.
    pub(super) news: Futex,
    /// The descendant that was last found to be the one to fail. Only a hint.
    pub(super) victim: AtomicU32,
    link: AtomicU32,
    pub(super) has_had_children: AtomicBool,
    /// Whether its limit is set aside, or is to be. It does not change while the budget lives.
    pub(super) is_seated: AtomicBool,
    /// A copy of what `seat` says, for those who have no lock.
    pub(super) has_queue: AtomicBool,
    pub(super) is_listed: AtomicBool,
    pub(super) seat: UnsafeCell<Seat>,
    pub(super) name: Locked<Name>,
}

// SAFETY: the lock of the admissions guards `seat`, and everything else is shareable.
unsafe impl Sync for Record {}

// SAFETY: `new` sets every field to zero.
unsafe impl Zeroable for Record {}

impl Default for Record {
    fn default() -> Self {
        Self::new()
    }
}

impl Linked for Record {
    fn link(&self) -> &AtomicU32 {
        &self.link
    }
}

/// The bytes in a balance.
#[inline]
pub(super) fn bytes_in(balance: u64) -> i64 {
    if balance as i64 > OPEN / 2 { balance as i64 - OPEN } else { balance as i64 }
}

/// A size as a term in a balance. What is cut off is more than any machine has.
#[inline]
pub(crate) fn amount(bytes: usize) -> i64 {
    (bytes as u64).min(1 << 60) as i64
}

// ORDERING: Relaxed. Whoever has a handle or a block of the budget comes after its opening. Anyone
// else is scanning, and takes what it reads as a hint.
impl Record {
    const_fn! {
        pub(super) fn new() -> Self {
            Self {
                balance: AtomicU64::new(0),
                limit: AtomicUsize::new(0),
                peak: AtomicUsize::new(0),
                wake_below: AtomicUsize::new(0),
                holders: AtomicU64::new(0),
                parent: AtomicU32::new(0),
                depth: AtomicU32::new(0),
                runs: AtomicU32::new(0),
                failing: AtomicU32::new(0),
                waiters: AtomicU32::new(0),
                blocked: AtomicU32::new(0),
                news: Futex::new(0),
                victim: AtomicU32::new(0),
                link: AtomicU32::new(0),
                has_had_children: AtomicBool::new(false),
                is_seated: AtomicBool::new(false),
                has_queue: AtomicBool::new(false),
                is_listed: AtomicBool::new(false),
                seat: UnsafeCell::new(Seat::EMPTY),
                name: Locked::new(Name::EMPTY),
            }
        }
    }

    #[inline]
    pub(super) fn parent(&self) -> Id {
        self.parent.load(Relaxed)
    }

    /// The use, without what tills hold.
    #[inline]
    pub(super) fn settled(&self) -> i64 {
        bytes_in(self.balance.load(Relaxed))
    }

    #[inline]
    pub(super) fn limit(&self) -> i64 {
        amount(self.limit.load(Relaxed))
    }

    pub(super) fn is_free(&self) -> bool {
        self.balance.load(Relaxed) == 0
    }

    #[inline]
    pub(super) fn note_peak(&self, used: i64) {
        if used > amount(self.peak.load(Relaxed)) {
            self.peak.fetch_max(used as usize, Relaxed);
        }
    }
}
