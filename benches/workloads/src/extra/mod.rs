//! Other kinds of program, where the placement of blocks matters as much as the cost of a call.

mod data;
mod interpreter;
mod placement;

pub const WORKLOADS: &[crate::Workload] = &[
    ("interpreter", interpreter::run),
    ("lru", data::lru),
    ("columns", data::columns),
    ("hash-join", data::hash_join),
    ("mid-buffers", data::mid_buffers),
    ("io-buffers", data::io_buffers),
    ("aged-walk", placement::aged_walk),
    ("sharing-active", placement::sharing_active),
    ("sharing-passive", placement::sharing_passive),
];
