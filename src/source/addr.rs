//! Addresses as numbers, typed by the memory they point into.

use core::cmp::Ordering;
use core::fmt;
use core::hash::{Hash, Hasher};
use core::marker::PhantomData;
use core::ptr;

/// The memory space of this process. Only its addresses turn into pointers.
#[derive(Debug)]
pub enum Host {}

/// A position in the memory space `M`, which can be compared and offset but not read.
#[repr(transparent)]
pub struct Addr<M>(usize, PhantomData<fn() -> M>);

impl<M> Addr<M> {
    /// The address with this number.
    pub const fn new(number: usize) -> Self {
        Self(number, PhantomData)
    }

    /// The address as a number.
    pub const fn get(self) -> usize {
        self.0
    }

    /// The address `bytes` further on.
    pub const fn offset(self, bytes: usize) -> Self {
        Self::new(self.0.wrapping_add(bytes))
    }
}

impl Addr<Host> {
    /// The address of `pointer`. Exposes its provenance, which [`as_ptr`](Self::as_ptr) picks up.
    pub fn from_ptr(pointer: *mut u8) -> Self {
        Self::new(pointer.expose_provenance())
    }

    /// A pointer that is valid for as long as the block at this address is live.
    pub fn as_ptr(self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.0)
    }
}

// Derives would ask the same traits of `M`, which is only a marker.
impl<M> Clone for Addr<M> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<M> Copy for Addr<M> {}

impl<M> PartialEq for Addr<M> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<M> Eq for Addr<M> {}

impl<M> PartialOrd for Addr<M> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<M> Ord for Addr<M> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.cmp(&other.0)
    }
}

impl<M> Hash for Addr<M> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl<M> fmt::Debug for Addr<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}
