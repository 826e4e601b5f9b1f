//! A table that is mapped by whichever thread first needs it.
//!
//! # Progress
//!
//! Lock-free. Threads that race each map a table, and the losers unmap theirs.

use super::{free_table, new_table};
use crate::source::{AllocError, Source};
use crate::sys::sync::Ordering::{Acquire, Relaxed, Release};
use crate::sys::sync::{AtomicPtr, const_fn};
use crate::sys::{Table, Zeroable};
use core::marker::PhantomData;
use core::ptr;

/// A pointer that is set once, to a table whose length its owner knows.
pub(super) struct OnceTable<T>(AtomicPtr<T>, PhantomData<T>);

impl<T> OnceTable<T> {
    const_fn! {
        pub(super) fn new() -> Self {
            Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
        }
    }

    /// The first element, or null.
    #[inline(always)]
    pub(super) fn start(&self) -> *const T {
        // ORDERING: Acquire pairs with the Release in `offer`, which publishes the elements.
        self.0.load(Acquire)
    }

    /// Sets the pointer to `table`, or gives it back if another thread was first.
    #[cold]
    pub(super) fn offer(&self, table: Table<T>) -> Option<Table<T>> {
        let (len, start) = (table.len(), table.into_raw());
        // ORDERING: Release pairs with the Acquire in `start`. A loser goes through that too.
        let has_lost = self.0.compare_exchange(ptr::null_mut(), start, Release, Relaxed).is_err();
        // SAFETY: the table was given up just above, and was not published.
        has_lost.then(|| unsafe { Table::from_raw(start, len) })
    }

    /// # Safety
    ///
    /// `len` is that of the table, and this is the last use.
    pub(super) unsafe fn free(&mut self, len: usize) {
        // ORDERING: Relaxed. `&mut self` rules out other threads.
        let start = self.0.load(Relaxed);
        if !start.is_null() {
            // SAFETY: `offer` stored this table, and no borrow of it outlives `self`.
            let mut table = unsafe { Table::from_raw(start, len) };
            // SAFETY: the table is not read again, and does not drop its elements itself.
            unsafe { ptr::drop_in_place(&raw mut *table) };
        }
    }
}

/// An array of `LEN` records that takes no memory until it is first needed.
pub(crate) struct Lazy<T, const LEN: usize>(OnceTable<T>);

impl<T, const LEN: usize> Lazy<T, LEN> {
    const_fn! {
        pub(crate) fn new() -> Self {
            Self(OnceTable::new())
        }
    }

    #[inline(always)]
    pub(crate) fn get(&self) -> Option<&[T; LEN]> {
        // SAFETY: the pointer is null, or to `LEN` records that live as long as `self`.
        unsafe { self.0.start().cast::<[T; LEN]>().as_ref() }
    }

    #[inline]
    pub(crate) fn get_or_add(&self, source: &impl Source) -> Result<&[T; LEN], AllocError>
    where
        T: Zeroable,
    {
        loop {
            match self.get() {
                Some(records) => return Ok(records),
                None => self
                    .0
                    .offer(new_table(LEN, source)?)
                    .map_or((), |lost| free_table(lost, source)),
            }
        }
    }
}

impl<T, const LEN: usize> Default for Lazy<T, LEN> {
    fn default() -> Self {
        Self::new()
    }
}

// SAFETY: the default is a null pointer.
unsafe impl<T, const LEN: usize> Zeroable for Lazy<T, LEN> {}

impl<T, const LEN: usize> Drop for Lazy<T, LEN> {
    fn drop(&mut self) {
        // SAFETY: `get_or_add` always passes `LEN`.
        unsafe { self.0.free(LEN) };
    }
}
