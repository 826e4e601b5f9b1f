//! Runs one workload on millpond, with the profiler sampling.

#[global_allocator]
static HEAP: millpond::HostHeap = millpond::HostHeap;

fn main() -> std::process::ExitCode {
    millpond::profile::start();
    workloads::main()
}
