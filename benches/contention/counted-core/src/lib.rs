//! `core`, with atomics that count which thread writes which cache line.

mod atomics;
pub mod writes;

pub use core::*;

pub mod sync {
    pub mod atomic {
        pub use crate::atomics::*;
        pub use core::sync::atomic::{Ordering, compiler_fence, fence};
    }
}
