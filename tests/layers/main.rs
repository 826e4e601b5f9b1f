//! The public layers, over a backend that checks every call and fails on demand.

mod backend;
mod behaviour;
mod contract;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

const _: () = {
    use std::panic::{RefUnwindSafe, UnwindSafe};
    const fn can_cross_a_panic<T: UnwindSafe + RefUnwindSafe>() {}
    can_cross_a_panic::<millpond::layer::Limited<()>>();
};
