//! The real heap, in a shell just large enough to compile it.

pub(crate) mod geometry;
pub(crate) mod program;

mount! {
    "../../../src/host/heap/mod.rs" as pub(crate) mod heap;
}

/// The real table is only a hint for choosing a bin. Models name the bin themselves.
mod homes {
    pub(crate) fn mask(_number: u32) -> u8 {
        0
    }

    pub(crate) fn is_foreign(_addr: usize, _mask: u8) -> bool {
        false
    }

    pub(crate) fn set(_addr: usize, _mask: Option<u8>) {}
}
