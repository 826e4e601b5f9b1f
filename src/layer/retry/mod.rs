//! Waits for other threads' frees instead of failing at once.
//!
//! # Invariants
//!
//! No wake-up is lost. A waiter announces itself, fences, and then tries. A releaser frees,
//! fences, and then looks for waiters. So the try sees the memory, or the releaser the waiter.
//!
//! # Progress
//!
//! Only a failed request waits, and never past its deadline.

mod listeners;

pub use listeners::PressureGuard;
pub(crate) use listeners::on_listener_thread;

use crate::source::{AllocError, Block, Request, Source, Usage};
use crate::stats::Pressure;
use crate::sys;
use crate::sys::sync::Ordering::{Acquire, Relaxed, SeqCst};
use crate::sys::sync::{AtomicU32, AtomicU64, AtomicUsize, Futex, const_fn, fence};
use core::time::Duration;
use listeners::Listeners;

/// Frees into a thread's own cache wake nobody, so a waiter reclaims this often.
const RECLAIM_PERIOD: Duration = Duration::from_millis(10);

/// The end of a request that could not be served.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Refusal {
    pub(crate) error: AllocError,
    pub(crate) waited: Duration,
}

/// When the inner source fails: trims it, tells the pressure listeners, and waits for frees until
/// a deadline.
///
/// It does not wait for a request that can never fit, or in a process with no other thread.
pub struct Retry<S> {
    inner: S,
    others_could_free: fn() -> bool,
    /// Advanced by each release that sees a waiter.
    releases: Futex,
    // ORDERING: the fields below are Relaxed throughout. They are settings and counts, and
    // `waiters` is ordered by the two fences.
    waiters: AtomicU32,
    waiting_bytes: AtomicUsize,
    deadline_nanos: AtomicU64,
    soft_percent: AtomicU32,
    /// The use that listeners last heard of, or zero while it is below the soft threshold.
    use_told: AtomicUsize,
    retries: AtomicU64,
    failures: AtomicU64,
    listeners: Listeners,
}

const fn nanos(time: Duration) -> u64 {
    if time.as_nanos() > u64::MAX as u128 { u64::MAX } else { time.as_nanos() as u64 }
}

impl<S> Retry<S> {
    const_fn! {
        /// Lets each failed request wait up to `deadline`. With zero it trims and tries once more.
        pub fn new(inner: S, deadline: Duration) -> Self {
            Self {
                inner,
                others_could_free: || sys::has_other_threads(0),
                releases: Futex::new(0),
                waiters: AtomicU32::new(0),
                waiting_bytes: AtomicUsize::new(0),
                deadline_nanos: AtomicU64::new(nanos(deadline)),
                soft_percent: AtomicU32::new(85),
                use_told: AtomicUsize::new(0),
                retries: AtomicU64::new(0),
                failures: AtomicU64::new(0),
                listeners: Listeners::new(),
            }
        }
    }

    /// Replaces the test for whether waiting could help.
    pub(crate) const fn with_others_could_free(mut self, test: fn() -> bool) -> Self {
        self.others_could_free = test;
        self
    }

    /// The source inside.
    pub const fn inner(&self) -> &S {
        &self.inner
    }

    /// Changes how long a failed request waits.
    pub fn set_deadline(&self, deadline: Duration) {
        self.deadline_nanos.store(nanos(deadline), Relaxed);
    }

    /// Sets the soft threshold, in percent of the limit. It starts at 85, and is at most 100.
    pub fn set_soft_percent(&self, percent: u8) {
        self.soft_percent.store(percent.min(100).into(), Relaxed);
    }

    /// The sum of the requests that are waiting now.
    pub fn waiting_bytes(&self) -> usize {
        self.waiting_bytes.load(Relaxed)
    }

    /// How many requests failed at first and were tried again.
    pub fn num_retries(&self) -> u64 {
        self.retries.load(Relaxed)
    }

    /// How many requests were refused in the end.
    pub fn num_failures(&self) -> u64 {
        self.failures.load(Relaxed)
    }

    /// Sets both counts to zero.
    pub fn reset_counts(&self) {
        self.retries.store(0, Relaxed);
        self.failures.store(0, Relaxed);
    }

    /// Calls `listener` with the bytes wanted, whenever a request waits or use rises past the
    /// soft threshold, until the guard is dropped.
    ///
    /// Listeners run one after another, on a thread that the first call starts.
    pub fn on_pressure(&self, listener: impl Fn(usize) + Send + Sync + 'static) -> PressureGuard {
        self.use_told.store(0, Relaxed);
        self.listeners.add(listener)
    }

    /// Tells waiters that memory was freed by another way than `release`.
    #[inline]
    pub(crate) fn wake_waiters(&self) {
        // ORDERING: SeqCst pairs with the fence in `wait_for`; see the invariant above.
        fence(SeqCst);
        if self.waiters.load(Relaxed) != 0 {
            // ORDERING: Relaxed. The fence above releases to the Acquire in `wait_for`, so a waiter
            // that reads the new value, and will sleep on it, also sees the freed memory.
            self.releases.fetch_add(1, Relaxed);
            self.releases.wake_all();
        }
    }

    pub(crate) fn lock_for_fork(&self) {
        self.listeners.lock_for_fork();
    }

    pub(crate) fn unlock_after_fork(&self, in_child: bool) {
        if in_child {
            self.waiters.store(0, Relaxed);
            self.waiting_bytes.store(0, Relaxed);
        }
        self.listeners.unlock_after_fork();
    }
}

impl<S: Source> Retry<S> {
    /// How close the inner source is to its limit. Cached bytes do not count.
    pub fn pressure(&self) -> Pressure {
        if self.waiters.load(Relaxed) != 0 {
            Pressure::Critical
        } else if self.bytes_to_shed(self.inner.usage()) != 0 {
            Pressure::High
        } else {
            Pressure::Normal
        }
    }

    /// Zero below the soft threshold. Above, enough to get a little way under it.
    fn bytes_to_shed(&self, usage: Usage) -> usize {
        let Some(limit) = usage.limit else { return 0 };
        let soft = (limit as u128 * u128::from(self.soft_percent.load(Relaxed)) / 100) as usize;
        match usage.held.saturating_sub(usage.cached).saturating_sub(soft) {
            0 => 0,
            excess => excess + limit / 32,
        }
    }

    /// Tells listeners when use passes the soft threshold, and again at each further 1/64 of the
    /// limit. Called after use has grown.
    #[inline]
    pub(crate) fn watch_use(&self) {
        if !self.listeners.exist() {
            return;
        }
        let usage = self.inner.usage();
        let (used, wanted) = (usage.held.saturating_sub(usage.cached), self.bytes_to_shed(usage));
        let told = self.use_told.load(Relaxed);
        if wanted == 0 {
            if told != 0 {
                self.use_told.store(0, Relaxed);
            }
        } else if told == 0 || used.saturating_sub(told) >= usage.limit.unwrap_or(0) / 64 {
            self.use_told.store(used, Relaxed);
            self.listeners.tell(wanted);
        } else if used < told {
            self.use_told.store(used, Relaxed);
        }
    }

    /// Runs `attempt`, which needs about `size` bytes, under this layer's policy. `reclaim` frees
    /// whatever is cached. Neither may release through this layer, or the waiter wakes itself.
    #[inline]
    pub(crate) fn persist<T>(
        &self,
        size: usize,
        mut attempt: impl FnMut() -> Result<T, AllocError>,
        mut reclaim: impl FnMut(),
    ) -> Result<T, Refusal> {
        let result =
            attempt().or_else(|error| self.recover(size, error, &mut attempt, &mut reclaim));
        result.inspect(|_| self.watch_use())
    }

    #[cold]
    fn recover<T>(
        &self,
        size: usize,
        first_error: AllocError,
        attempt: &mut dyn FnMut() -> Result<T, AllocError>,
        reclaim: &mut dyn FnMut(),
    ) -> Result<T, Refusal> {
        let start = sys::now();
        let mut result = Err(self.explain(size, first_error));
        let may_pass =
            |result: &Result<T, AllocError>| result.as_ref().is_err_and(|e| e.is_temporary());
        if may_pass(&result) {
            self.retries.fetch_add(1, Relaxed);
            reclaim();
            result = attempt();
        }
        if may_pass(&result) {
            let patience = Duration::from_nanos(self.deadline_nanos.load(Relaxed));
            if !patience.is_zero() && (self.listeners.exist() || (self.others_could_free)()) {
                result = self.wait_for(size, start.saturating_add(patience), attempt, reclaim);
            } else {
                self.ask_listeners_for(size);
            }
        }
        result.map_err(|error| {
            self.failures.fetch_add(1, Relaxed);
            Refusal { error, waited: sys::now().saturating_sub(start) }
        })
    }

    /// An inner layer may have asked the limit for only a part of the request.
    fn explain(&self, size: usize, error: AllocError) -> AllocError {
        match error {
            AllocError::OverLimit { limit: most, .. } | AllocError::TooLarge { most, .. }
                if size > most =>
            {
                AllocError::TooLarge { requested: size, most }
            }
            // The request fits, but not with the page or the records that come with it.
            AllocError::TooLarge { most, .. } => AllocError::TooLarge { requested: size, most },
            other => other,
        }
    }

    fn ask_listeners_for(&self, bytes: usize) {
        if self.listeners.exist() {
            self.listeners.tell(bytes.max(self.bytes_to_shed(self.inner.usage())));
        }
    }

    fn wait_for<T>(
        &self,
        size: usize,
        deadline: Duration,
        attempt: &mut dyn FnMut() -> Result<T, AllocError>,
        reclaim: &mut dyn FnMut(),
    ) -> Result<T, AllocError> {
        self.waiting_bytes.fetch_add(size, Relaxed);
        self.waiters.fetch_add(1, Relaxed);
        // ORDERING: SeqCst pairs with the fence in `wake_waiters`; see the invariant above.
        fence(SeqCst);
        let mut next_reclaim = sys::now().saturating_add(RECLAIM_PERIOD).min(deadline);
        let mut just_reclaimed = true;
        let result = loop {
            // ORDERING: Acquire pairs with the fence in `wake_waiters`.
            let seen = self.releases.load(Acquire);
            let result = attempt();
            let now = sys::now();
            let is_last = just_reclaimed && now >= deadline;
            if is_last || !result.as_ref().is_err_and(|error| error.is_temporary()) {
                break result;
            }
            if just_reclaimed {
                self.ask_listeners_for(self.waiting_bytes());
            }
            self.releases.wait(seen, Some(next_reclaim.saturating_sub(now)));
            just_reclaimed = sys::now() >= next_reclaim;
            if just_reclaimed {
                reclaim();
                next_reclaim = sys::now().saturating_add(RECLAIM_PERIOD).min(deadline);
            }
        };
        self.waiters.fetch_sub(1, Relaxed);
        self.waiting_bytes.fetch_sub(size, Relaxed);
        result
    }
}

// SAFETY: blocks come from the inner source and go back to it unchanged.
unsafe impl<S: Source> Source for Retry<S> {
    type Space = S::Space;

    fn quantum(&self) -> usize {
        self.inner.quantum()
    }

    #[inline]
    fn granted_size(&self, size: usize) -> Option<usize> {
        self.inner.granted_size(size)
    }

    fn allocate(&self, request: Request) -> Result<Block<S::Space>, AllocError> {
        let result =
            self.persist(request.size(), || self.inner.allocate(request), || _ = self.inner.trim());
        result.map_err(|refusal| refusal.error)
    }

    unsafe fn release(&self, block: Block<S::Space>) {
        // SAFETY: every live block of this source is one of the inner source.
        unsafe { self.inner.release(block) };
        self.wake_waiters();
    }

    /// Does not wait: after an error the caller allocates and copies, and that waits.
    unsafe fn resize(
        &self,
        block: Block<S::Space>,
        request: Request,
    ) -> Result<Block<S::Space>, AllocError> {
        // SAFETY: every live block of this source is one of the inner source.
        let resized = unsafe { self.inner.resize(block, request) }?;
        if resized.size < block.size {
            self.wake_waiters();
        } else {
            self.watch_use();
        }
        Ok(resized)
    }

    fn trim(&self) -> usize {
        let trimmed = self.inner.trim();
        self.wake_waiters();
        trimmed
    }

    fn usage(&self) -> Usage {
        self.inner.usage()
    }

    fn charge_records(&self, bytes: usize) -> Result<(), AllocError> {
        self.inner.charge_records(bytes)
    }

    fn refund_records(&self, bytes: usize) {
        self.inner.refund_records(bytes);
    }
}
