//! Allocation, copies and kernel arguments, in the order of one stream.

use super::buffer::{allocate, size_in_bytes};
use super::cuda::KeptStream;
use super::engine::allocation::Allocation;
use super::engine::driver::{Access, Code, RawStream, Transfer};
use super::engine::lane::Lane;
use super::engine::queue::Queue;
use super::engine::store::Store;
use super::{DeviceBuffer, DeviceError, DeviceView, DeviceViewMut, KernelArg, PinnedBuffer};
use cudarc::driver::{CudaStream, DeviceRepr, ValidAsZeroBits};
use std::any::Any;
use std::borrow::Cow;
use std::sync::Arc;
use std::{fmt, ptr};

/// A stream of a [`DeviceHeap`](super::DeviceHeap), with a cache of its own. Clones share both.
///
/// A buffer that is dropped serves this stream's next request at once, with no event and no wait.
/// Any buffer of the heap may be used on any of its streams, and the heap adds the waits.
#[derive(Clone)]
pub struct Stream {
    store: &'static Store,
    lane: Arc<Lane>,
    queue: Arc<Queue>,
}

impl Stream {
    pub(super) fn new(store: &'static Store, lane: Arc<Lane>) -> Self {
        let queue = lane.queue.clone().expect("only pinned memory has a lane with no stream");
        Self { store, lane, queue }
    }

    /// The per-thread default stream is another stream, with another cache, on each thread.
    #[inline]
    pub(super) fn here(&self) -> Result<Cow<'_, Self>, Code> {
        match self.queue.is_here() {
            true => Ok(Cow::Borrowed(self)),
            false => Ok(Cow::Owned(Self::new(
                self.store,
                self.store.default_lane(RawStream::PER_THREAD)?,
            ))),
        }
    }

    pub(super) fn store(&self) -> &'static Store {
        self.store
    }

    pub(super) fn lane(&self) -> &Arc<Lane> {
        &self.lane
    }

    pub(super) fn queue(&self) -> &Arc<Queue> {
        &self.queue
    }

    /// The cudarc stream, for launches and cuBLAS. `None` on a simulated device.
    pub fn cuda(&self) -> Option<&Arc<CudaStream>> {
        cuda_stream(&self.queue)
    }

    /// Blocks until the work that is queued now has run.
    ///
    /// If the stream's cache has just grown loose and the device is idle, it is tightened here.
    pub fn synchronize(&self) -> Result<(), DeviceError> {
        let here = self.here()?;
        here.queue.check_outside_capture()?;
        here.drain()
    }

    /// A buffer of `len` zeroed elements.
    #[track_caller]
    pub fn zeros<T: DeviceRepr + ValidAsZeroBits + Copy>(
        &self,
        len: usize,
    ) -> Result<DeviceBuffer<T>, DeviceError> {
        let here = self.here()?;
        // SAFETY: the buffer is not returned unless it is zeroed.
        let mut buffer = unsafe { here.uninit(len) }?;
        let (size, to) = (buffer.num_bytes(), here.writes(&mut buffer)?.start());
        // SAFETY: the buffer has `size` bytes, and the heap keeps them for queued work.
        unsafe { here.transfer(Transfer::Zero { to }, size) }?;
        Ok(buffer)
    }

    /// A buffer with a copy of `values`. It waits for the stream, as [`copy_in`](Self::copy_in) does.
    #[track_caller]
    pub fn upload<T: DeviceRepr + Copy>(
        &self,
        values: &[T],
    ) -> Result<DeviceBuffer<T>, DeviceError> {
        // SAFETY: the buffer is not returned unless it is filled.
        let mut buffer = unsafe { self.uninit(values.len()) }?;
        self.copy_in(values, &mut buffer)?;
        Ok(buffer)
    }

    /// A buffer of `len` elements with unknown contents.
    ///
    /// # Safety
    ///
    /// No element may be read before it is written.
    #[inline]
    #[track_caller]
    pub unsafe fn uninit<T: DeviceRepr + Copy>(
        &self,
        len: usize,
    ) -> Result<DeviceBuffer<T>, DeviceError> {
        // Not through `here`, whose result would be copied on the warm path.
        let of_this_thread;
        let lane = if self.queue.is_here() {
            &self.lane
        } else {
            of_this_thread = self.store.default_lane(RawStream::PER_THREAD)?;
            &of_this_thread
        };
        let buffer = |allocation| DeviceBuffer::new(allocation, lane, len);
        allocate(self.store, lane, size_in_bytes::<T>(len)?, buffer)
    }

    /// Copies from the host to a buffer or view of the same length, and waits for the stream,
    /// since `from` is borrowed only for the call.
    pub fn copy_in<'a, T: DeviceRepr + Copy + 'a>(
        &self,
        from: &[T],
        to: impl Into<DeviceViewMut<'a, T>>,
    ) -> Result<(), DeviceError> {
        let (here, to) = (self.here()?, to.into());
        let Some(size) = common_size::<T>(from.len(), to.len())? else { return Ok(()) };
        here.queue.check_outside_capture()?;
        let (host, to) = (from.as_ptr().expose_provenance(), here.awaited(to.0, Access::Write)?);
        // SAFETY: both sides have `size` bytes, and `from` is borrowed until the work has run.
        unsafe { here.transfer_now(Transfer::Upload { host, to }, size) }
    }

    /// Copies a buffer or view to a host slice of the same length, and waits for the stream.
    pub fn copy_out<'a, T: DeviceRepr + Copy + 'a>(
        &self,
        from: impl Into<DeviceView<'a, T>>,
        to: &mut [T],
    ) -> Result<(), DeviceError> {
        // SAFETY: `to` has that many elements, and is borrowed for the call.
        unsafe { self.copy_out_to(from.into(), to.as_mut_ptr(), to.len()) }
    }

    /// The contents of a buffer or view. It waits for the stream.
    pub fn download<'a, T: DeviceRepr + Copy + 'a>(
        &self,
        from: impl Into<DeviceView<'a, T>>,
    ) -> Result<Vec<T>, DeviceError> {
        let from = from.into();
        let mut values = Vec::with_capacity(from.len());
        // SAFETY: the vector has room for the elements, which the copy initialises.
        unsafe {
            self.copy_out_to(from, values.as_mut_ptr(), from.len())?;
            values.set_len(from.len());
        }
        Ok(values)
    }

    /// # Safety
    ///
    /// `to` has room for `len` elements that nobody else uses during the call.
    unsafe fn copy_out_to<T>(
        &self,
        from: DeviceView<'_, T>,
        to: *mut T,
        len: usize,
    ) -> Result<(), DeviceError> {
        let here = self.here()?;
        let Some(size) = common_size::<T>(from.len(), len)? else { return Ok(()) };
        here.queue.check_outside_capture()?;
        let (from, host) = (here.awaited(from, Access::Read)?, to.expose_provenance());
        // SAFETY: both sides have `size` bytes, and `to` stays ours until the work has run.
        unsafe { here.transfer_now(Transfer::Download { from, host }, size) }
    }

    /// Queues a copy between two buffers or views of the same length.
    pub fn copy<'a, T: DeviceRepr + Copy + 'a>(
        &self,
        from: impl Into<DeviceView<'a, T>>,
        to: impl Into<DeviceViewMut<'a, T>>,
    ) -> Result<(), DeviceError> {
        let (here, from, to) = (self.here()?, from.into(), to.into());
        let Some(size) = common_size::<T>(from.len(), to.len())? else { return Ok(()) };
        let (from, to) = (here.reads(from)?.start(), here.writes(to)?.start());
        // SAFETY: both sides have `size` bytes, which the heap keeps for queued work.
        Ok(unsafe { here.transfer(Transfer::Copy { from, to }, size) }?)
    }

    /// Queues a copy from pinned memory to a buffer or view of the same length.
    pub fn copy_in_pinned<'a, T: DeviceRepr + Copy + 'a>(
        &self,
        from: &PinnedBuffer<T>,
        to: impl Into<DeviceViewMut<'a, T>>,
    ) -> Result<(), DeviceError> {
        let (here, to) = (self.here()?, to.into());
        let Some(size) = common_size::<T>(from.len(), to.len())? else { return Ok(()) };
        here.check_same_heap(&from.allocation)?;
        let what = Transfer::Upload { host: from.allocation.start(), to: here.writes(to)?.start() };
        // SAFETY: both sides have `size` bytes, which the heap keeps for queued work.
        let enqueue = || unsafe { here.transfer(what, size) };
        Ok(from.allocation.use_briefly(&here.queue, Access::Read, enqueue)?)
    }

    /// Queues a copy from a buffer or view to pinned memory of the same length.
    pub fn copy_out_pinned<'a, T: DeviceRepr + Copy + 'a>(
        &self,
        from: impl Into<DeviceView<'a, T>>,
        to: &mut PinnedBuffer<T>,
    ) -> Result<(), DeviceError> {
        let (here, from) = (self.here()?, from.into());
        let Some(size) = common_size::<T>(from.len(), to.len())? else { return Ok(()) };
        here.check_same_heap(&to.allocation)?;
        let (from, host) = (here.reads(from)?.start(), to.allocation.start());
        // SAFETY: both sides have `size` bytes, which the heap keeps for queued work. The host
        // cannot look at `to` again without waiting for it.
        let enqueue = || unsafe { here.transfer(Transfer::Download { from, host }, size) };
        Ok(to.allocation.use_briefly(&here.queue, Access::Write, enqueue)?)
    }

    /// The argument for a kernel that reads a buffer or view, and is launched next on this stream.
    ///
    /// A launch does not tell its arguments which stream it is on, so they have to come from here.
    pub fn reads<'a, T: 'a>(
        &self,
        view: impl Into<DeviceView<'a, T>>,
    ) -> Result<KernelArg<'a>, DeviceError> {
        self.argument(view.into(), Access::Read)
    }

    /// Like [`reads`](Self::reads), for a kernel that may also write.
    pub fn writes<'a, T: 'a>(
        &self,
        view: impl Into<DeviceViewMut<'a, T>>,
    ) -> Result<KernelArg<'a>, DeviceError> {
        self.argument(view.into().0, Access::Write)
    }

    fn argument<'a, T>(
        &self,
        view: DeviceView<'a, T>,
        access: Access,
    ) -> Result<KernelArg<'a>, DeviceError> {
        let (here, span) = (self.here()?, view.span());
        if !span.is_empty() {
            here.check_same_heap(&view.buffer.allocation)?;
            view.buffer.allocation.use_on(&here.queue, access)?;
            here.queue.gpu.driver.note_use(here.queue.raw, span.clone(), access);
        }
        Ok(KernelArg::new(span.start))
    }

    fn check_same_heap(&self, allocation: &Allocation) -> Result<(), DeviceError> {
        let is_ours = ptr::eq(allocation.store.gpu, self.queue.gpu);
        if is_ours { Ok(()) } else { Err(DeviceError::ForeignContext) }
    }

    /// The address of a view that is not empty, for a copy that the host waits for.
    fn awaited<T>(&self, view: DeviceView<'_, T>, access: Access) -> Result<usize, DeviceError> {
        self.check_same_heap(&view.buffer.allocation)?;
        view.buffer.allocation.use_and_wait(&self.queue, access)?;
        Ok(view.span().start)
    }

    /// # Safety
    ///
    /// Both sides have `size` bytes, and stay valid until the work has run.
    unsafe fn transfer(&self, what: Transfer, size: usize) -> Result<(), Code> {
        if size == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise, and the size is not zero.
        self.queue.gpu.call(|driver| unsafe { driver.transfer(self.queue.raw, what, size) })
    }

    /// # Safety
    ///
    /// Both sides have `size` bytes, and stay valid during the call.
    unsafe fn transfer_now(&self, what: Transfer, size: usize) -> Result<(), DeviceError> {
        // SAFETY: the work has run before this returns, or the context is lost and runs nothing.
        unsafe { self.transfer(what, size) }?;
        // Not through an event, whose creation could fail with the copy still queued.
        self.drain()
    }

    fn drain(&self) -> Result<(), DeviceError> {
        self.queue.gpu.call(|driver| driver.drain(self.queue.raw))?;
        self.store.tidy(&self.lane);
        Ok(())
    }
}

/// The bytes of a copy, or `None` if it has none.
fn common_size<T>(from: usize, to: usize) -> Result<Option<usize>, DeviceError> {
    if from != to {
        return Err(DeviceError::LengthMismatch { from, to });
    }
    Ok(Some(from * size_of::<T>()).filter(|&size| size != 0))
}

pub(super) fn cuda_stream(queue: &Queue) -> Option<&Arc<CudaStream>> {
    (queue.keeper.as_deref()? as &dyn Any).downcast_ref().map(KeptStream::get)
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({:#x})", self.queue.raw.0)
    }
}
