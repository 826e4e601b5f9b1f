//! Typed buffers, and borrowed parts of them.

use super::DeviceError;
use super::charging::serve_charged;
use super::engine::allocation::Allocation;
use super::engine::driver::ALIGN;
use super::engine::lane::Lane;
use super::engine::ledger::Holder;
use super::engine::request::LaneRequest;
use super::engine::store::Store;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};
use std::panic::Location;
use std::sync::Arc;

#[inline]
pub(super) fn size_in_bytes<T>(len: usize) -> Result<usize, DeviceError> {
    if align_of::<T>() > ALIGN {
        return Err(DeviceError::Unsupported("buffers are aligned to no more than 512 bytes"));
    }
    let element_size = size_of::<T>();
    match len.checked_mul(element_size) {
        Some(size) if size <= isize::MAX as usize => Ok(size),
        _ => Err(DeviceError::SizeOverflow { len, element_size }),
    }
}

/// Grants `size` bytes for use on the stream of `lane`, and returns what `wrap` makes of them.
#[inline]
#[track_caller]
pub(super) fn allocate<T>(
    store: &'static Store,
    lane: &Arc<Lane>,
    size: usize,
    wrap: impl FnOnce(Allocation) -> T,
) -> Result<T, DeviceError> {
    let holder = &Holder::Site(Location::caller());
    serve_charged(LaneRequest { store, lane, size, holder, may_be_captured: true }, wrap)
}

/// Elements of `T` on the card, aligned to 512 bytes. Made by a [`Stream`](super::Stream).
///
/// Dropping it returns the memory to the heap. That works on any thread, even while work on the
/// buffer is queued, and never calls the driver.
pub struct DeviceBuffer<T> {
    pub(super) allocation: Allocation,
    /// The lane that was asked, unless it is the allocation's own.
    asked: Option<Arc<Lane>>,
    len: usize,
    elements: PhantomData<fn(T) -> T>,
}

impl<T> DeviceBuffer<T> {
    #[inline]
    pub(super) fn new(allocation: Allocation, asked: &Arc<Lane>, len: usize) -> Self {
        let is_own = allocation.lane().is_some_and(|lane| Arc::ptr_eq(lane, asked));
        Self { allocation, asked: (!is_own).then(|| Arc::clone(asked)), len, elements: PhantomData }
    }

    /// The lane of the stream that made the buffer.
    pub(super) fn lane(&self) -> &Arc<Lane> {
        self.asked.as_ref().or(self.allocation.lane()).expect("`new` keeps one of the two")
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The size of the elements together.
    pub fn num_bytes(&self) -> usize {
        self.len * size_of::<T>()
    }

    /// The device address, or 0 for zero bytes. The heap does not see work that uses only this.
    pub fn address(&self) -> u64 {
        self.allocation.start() as u64
    }

    /// Lists the buffer under `tag` in reports and errors, instead of under its call site.
    pub fn tagged(self, tag: impl Into<Arc<str>>) -> Self {
        self.allocation.set_holder(Holder::Tag(tag.into()));
        self
    }

    /// A part of the buffer, to read.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<DeviceView<'_, T>, DeviceError> {
        DeviceView::from(self).slice(range)
    }

    /// A part of the buffer, to write.
    pub fn slice_mut(
        &mut self,
        range: impl RangeBounds<usize>,
    ) -> Result<DeviceViewMut<'_, T>, DeviceError> {
        self.slice(range).map(DeviceViewMut)
    }
}

/// A part of a [`DeviceBuffer`] that can be read.
pub struct DeviceView<'a, T> {
    pub(super) buffer: &'a DeviceBuffer<T>,
    first: usize,
    len: usize,
}

impl<T> DeviceView<'_, T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// A part of the view.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self, DeviceError> {
        let start = match range.start_bound() {
            Bound::Included(&start) => Some(start),
            Bound::Excluded(start) => start.checked_add(1),
            Bound::Unbounded => Some(0),
        };
        let end = match range.end_bound() {
            Bound::Included(end) => end.checked_add(1),
            Bound::Excluded(&end) => Some(end),
            Bound::Unbounded => Some(self.len),
        };
        match (start, end) {
            (Some(start), Some(end)) if start <= end && end <= self.len => {
                Ok(Self { buffer: self.buffer, first: self.first + start, len: end - start })
            }
            _ => {
                let [start, end] = [start, end].map(|bound| bound.unwrap_or(usize::MAX));
                Err(DeviceError::OutOfBounds { start, end, len: self.len })
            }
        }
    }

    /// The device addresses.
    pub(super) fn span(&self) -> Range<usize> {
        let start = self.buffer.allocation.start() + self.first * size_of::<T>();
        start..start + self.len * size_of::<T>()
    }
}

impl<T> Clone for DeviceView<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for DeviceView<'_, T> {}

/// A part of a [`DeviceBuffer`] that can be written. It has the only borrow of the whole buffer.
pub struct DeviceViewMut<'a, T>(pub(super) DeviceView<'a, T>);

impl<T> DeviceViewMut<'_, T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A part of the view, to read.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<DeviceView<'_, T>, DeviceError> {
        self.0.slice(range)
    }

    /// A part of the view, to write.
    pub fn slice_mut(
        &mut self,
        range: impl RangeBounds<usize>,
    ) -> Result<DeviceViewMut<'_, T>, DeviceError> {
        self.0.slice(range).map(DeviceViewMut)
    }
}

impl<'a, T> From<&'a DeviceBuffer<T>> for DeviceView<'a, T> {
    fn from(buffer: &'a DeviceBuffer<T>) -> Self {
        Self { buffer, first: 0, len: buffer.len }
    }
}

impl<'a, T> From<&'a DeviceViewMut<'_, T>> for DeviceView<'a, T> {
    fn from(view: &'a DeviceViewMut<'_, T>) -> Self {
        view.0
    }
}

impl<'a, T> From<&'a mut DeviceBuffer<T>> for DeviceViewMut<'a, T> {
    fn from(buffer: &'a mut DeviceBuffer<T>) -> Self {
        Self((&*buffer).into())
    }
}

impl<'a, T> From<&'a mut DeviceViewMut<'_, T>> for DeviceViewMut<'a, T> {
    fn from(view: &'a mut DeviceViewMut<'_, T>) -> Self {
        Self(view.0)
    }
}

impl<T> fmt::Debug for DeviceView<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}; {}] at {:#x}", std::any::type_name::<T>(), self.len, self.span().start)
    }
}

impl<T> fmt::Debug for DeviceViewMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<T> fmt::Debug for DeviceBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        DeviceView::from(self).fmt(f)
    }
}

/// A device pointer for one launch. Pass a reference to it to cudarc's `arg`.
#[derive(Debug)]
#[repr(transparent)]
pub struct KernelArg<'a>(u64, PhantomData<&'a ()>);

impl KernelArg<'_> {
    pub(super) fn new(address: usize) -> Self {
        Self(address as u64, PhantomData)
    }

    /// The pointer as a number, for libraries that take raw pointers.
    pub fn address(&self) -> u64 {
        self.0
    }

    pub(super) fn start(&self) -> usize {
        self.0 as usize
    }
}
