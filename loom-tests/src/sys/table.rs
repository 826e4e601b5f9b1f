//! Tables whose elements are built one by one, since zero bytes are no loom atomic.
//!
//! Loom counts building an atomic as a plain write, so it also checks how a table is published.

use super::sync::{AtomicU32, AtomicU64};
use core::mem::ManuallyDrop;
use core::ops::{Deref, DerefMut};

/// # Safety
///
/// Nothing is asked here. The trait is unsafe because the real one is.
pub(crate) unsafe trait Zeroable: Default {}

// SAFETY: nothing is asked.
unsafe impl Zeroable for AtomicU32 {}
// SAFETY: nothing is asked.
unsafe impl Zeroable for AtomicU64 {}
// SAFETY: nothing is asked.
unsafe impl<T> Zeroable for Table<T> {}

/// Like the real one, it does not drop its elements.
pub(crate) struct Table<T>(Vec<T>);

impl<T> Table<T> {
    pub(crate) const fn empty() -> Self {
        Self(Vec::new())
    }

    pub(crate) fn bytes_for(len: usize) -> usize {
        len * size_of::<T>()
    }

    pub(crate) fn into_raw(self) -> *mut T {
        Box::into_raw(core::mem::take(&mut ManuallyDrop::new(self).0).into_boxed_slice()).cast()
    }

    /// # Safety
    ///
    /// `start` came from `into_raw` on a table of `len` elements, and has no other owner.
    pub(crate) unsafe fn from_raw(start: *mut T, len: usize) -> Self {
        // SAFETY: `into_raw` gave up a boxed slice of this length.
        Self(unsafe { Box::from_raw(core::ptr::slice_from_raw_parts_mut(start, len)) }.into_vec())
    }
}

impl<T: Zeroable> Table<T> {
    pub(crate) fn zeroed(len: usize) -> Option<Self> {
        Some(Self((0..len).map(|_| T::default()).collect()))
    }
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self::empty()
    }
}

impl<T> Deref for Table<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> DerefMut for Table<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}

impl<T> Drop for Table<T> {
    fn drop(&mut self) {
        self.0.drain(..).for_each(core::mem::forget);
    }
}
