//! Page-locked host memory, pooled by the same layers as the card's.

use super::DeviceError;
use super::buffer::{allocate, size_in_bytes};
use super::engine::allocation::Allocation;
use super::engine::driver::Access;
use super::engine::lane::Lane;
use super::engine::ledger::Holder;
use super::engine::store::Store;
use cudarc::driver::ValidAsZeroBits;
use std::marker::PhantomData;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::{fmt, slice};

/// Elements of `T` in page-locked host memory, for copies that do not block the host.
///
/// The host can reach them only through methods that first wait for those copies. Dropping the
/// buffer does not wait: the heap keeps the memory back until the copies have run.
pub struct PinnedBuffer<T> {
    pub(super) allocation: Allocation,
    /// Where the host sees the block. The driver takes those addresses for pageable memory.
    host_address: usize,
    len: usize,
    elements: PhantomData<T>,
}

impl<T: Copy> PinnedBuffer<T> {
    #[track_caller]
    fn uninit(store: &'static Store, lane: &Arc<Lane>, len: usize) -> Result<Self, DeviceError> {
        let allocation = allocate(store, lane, size_in_bytes::<T>(len)?, |allocation| allocation)?;
        let host_address =
            allocation.lane().map_or(0, |_| store.gpu.driver.host_address(allocation.start()));
        Ok(Self { allocation, host_address, len, elements: PhantomData })
    }

    #[track_caller]
    pub(super) fn zeros(
        store: &'static Store,
        lane: &Arc<Lane>,
        len: usize,
    ) -> Result<Self, DeviceError>
    where
        T: ValidAsZeroBits,
    {
        let buffer = Self::uninit(store, lane, len)?;
        // SAFETY: the block has room for `len` elements, and no work touches a free pinned block.
        unsafe { buffer.start().write_bytes(0, len) };
        Ok(buffer)
    }

    #[track_caller]
    pub(super) fn from_slice(
        store: &'static Store,
        lane: &Arc<Lane>,
        values: &[T],
    ) -> Result<Self, DeviceError> {
        let buffer = Self::uninit(store, lane, values.len())?;
        // SAFETY: as in `zeros`, and a new block cannot overlap `values`.
        unsafe { buffer.start().copy_from_nonoverlapping(values.as_ptr(), values.len()) };
        Ok(buffer)
    }
}

impl<T> PinnedBuffer<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Lists the buffer under `tag` in reports and errors, instead of under its call site.
    pub fn tagged(self, tag: impl Into<Arc<str>>) -> Self {
        self.allocation.set_holder(Holder::Tag(tag.into()));
        self
    }

    /// The elements, once queued copies into them have run.
    pub fn as_slice(&self) -> Result<&[T], DeviceError> {
        self.allocation.settle(Access::Read)?;
        // SAFETY: the elements are initialised, no write is queued, and a new one needs `&mut`.
        Ok(unsafe { slice::from_raw_parts(self.start(), self.len) })
    }

    /// The elements, once queued copies into and out of them have run.
    ///
    /// To the driver a slice is pageable memory, so a copy that is given one makes the host wait,
    /// as with a `Vec`. For a copy that does not, give cudarc the buffer itself.
    pub fn as_mut_slice(&mut self) -> Result<&mut [T], DeviceError> {
        self.allocation.settle(Access::Write)?;
        // SAFETY: the elements are initialised, no copy is queued, and a new one needs a borrow.
        Ok(unsafe { slice::from_raw_parts_mut(self.start(), self.len) })
    }

    /// The first element, for the host.
    fn start(&self) -> *mut T {
        pointer_to(self.host_address)
    }

    /// The first element, for a copy that the heap knows of.
    pub(super) fn pinned_start(&self) -> *mut T {
        pointer_to(self.allocation.start())
    }
}

/// Aligned and not null, even for zero bytes.
fn pointer_to<T>(address: usize) -> *mut T {
    if address == 0 {
        NonNull::dangling().as_ptr()
    } else {
        ptr::with_exposed_provenance_mut(address)
    }
}

impl<T> fmt::Debug for PinnedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pinned [{}; {}] at {:p}", std::any::type_name::<T>(), self.len, self.start())
    }
}
