//! Runs one workload on the system allocator.

#[global_allocator]
static HEAP: std::alloc::System = std::alloc::System;

fn main() -> std::process::ExitCode {
    workloads::main()
}
