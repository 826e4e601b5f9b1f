//! A stream's identity, which unlike its handle is never reissued nor shared between threads.

use super::capture::Scope;
use super::driver::{Code, Keeper, RawStream};
use super::gpu::{Fence, Gpu};
use crate::sys::Locked;
use crate::sys::sync::AtomicBool;
use crate::sys::sync::Ordering::Relaxed;
use std::sync::{Arc, Weak};

std::thread_local! {
    /// Its address names the thread. A `Weak` keeps that address from going to a later thread.
    static THIS_THREAD: Arc<()> = Arc::new(());
}

/// `None` while the thread is exiting.
pub(super) fn this_thread() -> Option<Weak<()>> {
    THIS_THREAD.try_with(Arc::downgrade).ok()
}

pub(crate) struct Queue {
    pub(crate) gpu: &'static Gpu,
    pub(crate) raw: RawStream,
    pub(crate) keeper: Box<dyn Keeper>,
    /// For a per-thread default stream, its thread.
    thread: Option<Weak<()>>,
    /// Set during the heap's own capture of this stream.
    pub(super) scope: Locked<Option<Scope>>,
    /// Whether `scope` is set.
    // ORDERING: Relaxed throughout. It only says whether to take the lock.
    pub(super) has_scope: AtomicBool,
}

impl Queue {
    pub(super) fn new(
        gpu: &'static Gpu,
        raw: RawStream,
        keeper: Box<dyn Keeper>,
        thread: Option<Weak<()>>,
    ) -> Self {
        let (scope, has_scope) = (Locked::new(None), AtomicBool::new(false));
        Self { gpu, raw, keeper, thread, scope, has_scope }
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
        match &self.thread {
            Some(thread) => thread.strong_count() == 0,
            None => self.raw != RawStream::LEGACY && self.keeper.is_last(),
        }
    }

    #[inline]
    pub(crate) fn in_scope(&self) -> bool {
        self.has_scope.load(Relaxed)
    }

    /// Whether anybody is capturing this stream. The legacy stream cannot be captured.
    #[inline]
    pub(crate) fn is_capturing(&self) -> Result<bool, Code> {
        if self.raw == RawStream::LEGACY {
            return self.gpu.health().map(|()| false);
        }
        self.gpu.call(|driver| driver.seems_capturing(self.raw))
    }

    /// A point after all the work that is queued now. Works on any thread, and during the heap's
    /// own capture. During anybody else's it fails, and leaves the capture intact.
    pub(crate) fn fence(&self) -> Result<Arc<Fence>, Code> {
        self.gpu.health()?;
        match &*self.scope.lock() {
            Some(scope) => Ok(Arc::clone(&scope.start)),
            None => self.record(),
        }
    }

    pub(super) fn record(&self) -> Result<Arc<Fence>, Code> {
        // The legacy stream's work follows that of every thread's default stream.
        let raw = if self.is_here() { self.raw } else { RawStream::LEGACY };
        let refuse_capture = || match self.gpu.call(|driver| driver.is_capturing(raw))? {
            true => Err(Code::CAPTURING),
            false => Ok(()),
        };
        refuse_capture()?;
        let fence = Fence { gpu: self.gpu, event: self.gpu.call(|driver| driver.record(raw))? };
        // Another thread may have begun a capture meanwhile. Asking about the event would break it.
        refuse_capture()?;
        Ok(Arc::new(fence))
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
