//! The real heap, in a shell just large enough to compile it.

pub(crate) mod geometry;

mount! {
    "../../../src/host/heap/mod.rs" as pub(crate) mod heap;
}

/// The real table is only a hint for choosing a bin. Models name the bin themselves.
mod homes {
    pub(crate) fn set(_slab: usize, _home: u8) {}
}
