//! The host heap as a program's global allocator.
//!
//! The heap is global, so each case runs on the main thread of a fresh process. Filters and
//! `--list` work as with the standard harness.

mod block;
mod harness;
mod stress;

#[global_allocator]
static HEAP: millpond::HostHeap = millpond::HostHeap;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

fn main() -> std::process::ExitCode {
    let cases = [stress::cases()];
    harness::run(cases.into_iter().flatten())
}
