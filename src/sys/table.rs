//! Arrays of records in pages of their own, for code that cannot call an allocator.

use super::memory;
use super::sync::{AtomicU32, AtomicU64};
use core::ops::{Deref, DerefMut};
use core::ptr::{self, NonNull};
use core::slice;

/// A type for which fresh pages are ready-made values. Loom builds them with `Default`.
///
/// # Safety
///
/// All zero bytes must be a valid value, equal to the default. The alignment must be at most 4 KiB.
pub(crate) unsafe trait Zeroable: Default {}

// SAFETY: the default of an atomic integer is zero.
unsafe impl Zeroable for AtomicU32 {}
// SAFETY: as above.
unsafe impl Zeroable for AtomicU64 {}

/// An owned slice in its own mapping. Pages that are never written cost no memory.
///
/// It does not drop its elements.
pub(crate) struct Table<T> {
    /// Null when `len` is zero.
    start: *mut T,
    len: usize,
}

// SAFETY: a table owns its elements, as a boxed slice does.
unsafe impl<T: Send> Send for Table<T> {}
// SAFETY: a shared table gives out only shared references.
unsafe impl<T: Sync> Sync for Table<T> {}

impl<T> Table<T> {
    pub(crate) const fn empty() -> Self {
        Self { start: ptr::null_mut(), len: 0 }
    }

    /// The memory that a table of `len` elements takes. Saturates on overflow.
    pub(crate) fn bytes_for(len: usize) -> usize {
        let bytes = len.saturating_mul(size_of::<T>());
        bytes.checked_next_multiple_of(memory::page_size()).unwrap_or(usize::MAX)
    }

    /// Gives up ownership, for `from_raw` to take again.
    pub(crate) fn into_raw(self) -> *mut T {
        core::mem::ManuallyDrop::new(self).start
    }

    /// # Safety
    ///
    /// `start` came from `into_raw` on a table of `len` elements, and has no other owner.
    pub(crate) unsafe fn from_raw(start: *mut T, len: usize) -> Self {
        Self { start, len }
    }
}

impl<T: Zeroable> Table<T> {
    /// `len` default values, or `None` if the OS refuses.
    pub(crate) fn zeroed(len: usize) -> Option<Self> {
        if len == 0 {
            return Some(Self::empty());
        }
        Some(Self { start: memory::map_records(Self::bytes_for(len))?.as_ptr().cast(), len })
    }
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self::empty()
    }
}

// SAFETY: the empty table is a null pointer and a zero length.
unsafe impl<T> Zeroable for Table<T> {}

impl<T> Deref for Table<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        if self.len == 0 {
            return &[];
        }
        // SAFETY: the mapping holds `len` elements, valid from the start by `Zeroable`.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }
}

impl<T> DerefMut for Table<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        if self.len == 0 {
            return &mut [];
        }
        // SAFETY: as in `deref`, and `&mut self` makes the borrow the only one.
        unsafe { slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl<T> Drop for Table<T> {
    fn drop(&mut self) {
        if let Some(start) = NonNull::new(self.start) {
            // SAFETY: `zeroed` mapped exactly this range, and no borrow outlives the table.
            unsafe { memory::unmap(start.cast(), Self::bytes_for(self.len)) };
        }
    }
}
