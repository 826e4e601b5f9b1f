//! The public layers, over a backend that checks every call and fails on demand.

mod backend;
mod behaviour;
mod contract;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
