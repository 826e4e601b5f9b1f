//! Runs one workload on millpond.

#[global_allocator]
static HEAP: millpond::HostHeap = millpond::HostHeap;

fn main() -> std::process::ExitCode {
    workloads::main()
}
