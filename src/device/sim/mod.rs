//! A simulated card, under the same [`Driver`](super::engine::driver::Driver) trait as CUDA.

mod card;
mod contents;
mod driver;
mod order;
mod ranges;

pub(crate) use driver::SimDriver;
