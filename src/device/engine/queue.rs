//! A stream's identity, which unlike its handle is never reissued nor shared between threads.

use super::capture::Scope;
use super::driver::{Code, Keeper, RawStream};
use super::gpu::{Fence, Gpu};
use crate::sys::Locked;
use crate::sys::sync::AtomicBool;
use crate::sys::sync::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};

/// An event on an idle stream takes a few microseconds to pass, so it is asked about this often.
const POLLS: usize = 16;

std::thread_local! {
    /// Its address names the thread. A `Weak` keeps that address from going to a later thread.
    static THIS_THREAD: Arc<()> = Arc::new(());
}

/// `None` while the thread is exiting.
pub(super) fn this_thread() -> Option<Weak<()>> {
    THIS_THREAD.try_with(Arc::downgrade).ok()
}

/// Who is capturing a stream into a graph.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Capturer {
    Nobody,
    Heap,
    Other,
}

pub(crate) struct Queue {
    pub(crate) gpu: &'static Gpu,
    pub(crate) raw: RawStream,
    /// `None` if the stream is only borrowed. Its owner calls `close` before destroying it.
    pub(crate) keeper: Option<Box<dyn Keeper>>,
    /// A point after the last work of a stream that has been closed.
    end: OnceLock<Result<Arc<Fence>, Code>>,
    /// For a per-thread default stream, its thread.
    thread: Option<Weak<()>>,
    /// Set during the heap's own capture of this stream.
    pub(super) scope: Locked<Option<Scope>>,
    /// Whether `scope` is set.
    // ORDERING: Relaxed throughout. It only says whether to take the lock.
    pub(super) has_scope: AtomicBool,
}

impl Queue {
    pub(crate) fn new(
        gpu: &'static Gpu,
        raw: RawStream,
        keeper: Option<Box<dyn Keeper>>,
        thread: Option<Weak<()>>,
    ) -> Self {
        let (scope, has_scope) = (Locked::new(None), AtomicBool::new(false));
        Self { gpu, raw, keeper, end: OnceLock::new(), thread, scope, has_scope }
    }

    /// Whether the handle means this stream on the calling thread.
    #[inline]
    pub(crate) fn is_here(&self) -> bool {
        self.thread.as_ref().is_none_or(|thread| {
            THIS_THREAD.try_with(|this| Arc::as_ptr(this) == thread.as_ptr()).unwrap_or(false)
        })
    }

    /// Whether only the heap could still queue work here.
    pub(super) fn is_abandoned(&self) -> bool {
        match (&self.thread, &self.keeper) {
            (Some(thread), _) => thread.strong_count() == 0,
            (None, Some(keeper)) => self.raw != RawStream::LEGACY && keeper.is_last(),
            (None, None) => self.end.get().is_some(),
        }
    }

    /// The stream is the calling thread's. The legacy stream cannot be captured.
    #[inline]
    pub(crate) fn capturer(&self) -> Result<Capturer, Code> {
        if self.has_scope.load(Relaxed) {
            return Ok(Capturer::Heap);
        }
        let can_be_captured = self.raw != RawStream::LEGACY && self.raw != RawStream::EVERY;
        match if can_be_captured { self.check_outside_capture() } else { self.gpu.health() } {
            Err(Code::CAPTURING) => Ok(Capturer::Other),
            result => result.map(|()| Capturer::Nobody),
        }
    }

    /// Fails if to fence the stream or to wait for it would disturb a capture. For the legacy
    /// stream, that is a capture of any blocking stream.
    #[inline]
    pub(crate) fn check_outside_capture(&self) -> Result<(), Code> {
        let is_capturing = self.gpu.call(|driver| driver.is_capturing(self.name_here()))?;
        if is_capturing { Err(Code::CAPTURING) } else { Ok(()) }
    }

    /// `None` outside a capture, and for a stream that the calling thread cannot name.
    pub(super) fn capture_id(&self) -> Result<Option<u64>, Code> {
        // As in `fence`, the lock keeps the stream from being closed.
        let _open = self.scope.lock();
        if self.name_here() == RawStream::LEGACY || self.end.get().is_some() {
            return Ok(None);
        }
        self.gpu.call(|driver| driver.capture_id(self.raw))
    }

    /// The legacy stream's work follows that of every thread's default stream.
    #[inline]
    fn name_here(&self) -> RawStream {
        if self.is_here() { self.raw } else { RawStream::LEGACY }
    }

    /// A point after all the work that is queued now. Works on any thread, and during the heap's
    /// own capture. During anybody else's it fails, and leaves the capture intact.
    pub(crate) fn fence(&self) -> Result<Arc<Fence>, Code> {
        self.gpu.health()?;
        match (&*self.scope.lock(), self.end.get()) {
            (Some(scope), _) => Ok(Arc::clone(&scope.start)),
            (None, Some(end)) => end.clone(),
            (None, None) => self.record(),
        }
    }

    /// Uses the handle for the last time. The lock keeps a `fence` from using it later.
    /// Model: `device::closing_a_stream_against_trim`.
    pub(crate) fn close(&self) {
        if !self.gpu.is_forked() {
            let _alone = self.scope.lock();
            self.end.get_or_init(|| self.record());
        }
    }

    pub(super) fn record(&self) -> Result<Arc<Fence>, Code> {
        self.check_outside_capture()?;
        let event = self.gpu.call(|driver| driver.record(self.name_here()))?;
        let fence = Fence { gpu: self.gpu, event };
        // Another thread may have begun a capture meanwhile. Asking about the event would break it.
        self.check_outside_capture()?;
        Ok(Arc::new(fence))
    }

    /// Whether the work that is queued now has run. `cuStreamQuery` could break a capture.
    pub(super) fn is_idle(&self) -> bool {
        self.fence().is_ok_and(|fence| (0..POLLS).any(|_| fence.is_passed() == Ok(true)))
    }

    /// Makes this stream's later work wait for `fence`. The stream is the calling thread's.
    pub(super) fn wait(&self, fence: &Fence) -> Result<(), Code> {
        self.gpu.call(|driver| driver.wait(self.raw, fence.event))
    }

    /// Blocks until the work that is queued now has run.
    pub(crate) fn drain(&self) -> Result<(), Code> {
        self.fence()?.synchronize()
    }
}
