//! Programs that press on an allocator, one to a process.
//!
//! Each gives a checksum that no allocator may change.

mod chain;
mod cores;
mod extra;
mod footprint;
mod histogram;
mod resident;
mod rng;
mod scale;
mod speed;
mod tail;

use std::process::ExitCode;

pub use chain::Chain;
pub use resident::peak_mib;
pub use rng::Rng;

pub struct Suite {
    pub name: &'static str,
    pub workloads: &'static [Workload],
    /// Whether the whole process's time and peak are the result, or the workloads' own figures.
    pub timed: bool,
    /// Whether its workloads take a number of threads, and are run with several.
    pub is_swept: bool,
    pub default_runs: usize,
}

const fn suite(name: &'static str, workloads: &'static [Workload], default_runs: usize) -> Suite {
    Suite { name, workloads, timed: true, is_swept: false, default_runs }
}

pub const SUITES: &[Suite] = &[
    suite("speed", speed::WORKLOADS, 15),
    suite("extra", extra::WORKLOADS, 15),
    Suite { is_swept: true, ..suite("cores", cores::WORKLOADS, 7) },
    suite("scale", scale::WORKLOADS, 5),
    Suite { timed: false, ..suite("tail", tail::WORKLOADS, 5) },
    Suite { timed: false, ..suite("footprint", footprint::WORKLOADS, 3) },
];

/// A name, and a function that returns the checksum.
pub type Workload = (&'static str, fn() -> u64);

/// The labels of the two lines that end every workload's output of `label: value` lines.
pub const CHECKSUM: &str = "checksum";
pub const PEAK: &str = "peak resident MiB";

fn report(label: &str, figure: f64) {
    println!("{label}: {figure:.3}");
}

/// Runs the workload that the command line names.
pub fn main() -> ExitCode {
    let wanted = std::env::args().nth(1).unwrap_or_default();
    let mut workloads = SUITES.iter().flat_map(|suite| suite.workloads);
    let Some((_, run)) = workloads.find(|(name, _)| *name == wanted) else {
        eprintln!("name one of these workloads:");
        for suite in SUITES {
            let names: Vec<_> = suite.workloads.iter().map(|(name, _)| *name).collect();
            eprintln!("  {}: {}", suite.name, names.join(" "));
        }
        return ExitCode::from(2);
    };
    println!("{CHECKSUM}: {}", run());
    report(PEAK, resident::peak_mib());
    ExitCode::SUCCESS
}

/// Runs `work(0)` to `work(count - 1)` on a thread each, and adds up the results.
fn on_threads(count: usize, work: impl Fn(usize) -> u64 + Sync) -> u64 {
    std::thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || work(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).fold(0, u64::wrapping_add)
    })
}

/// An empty vector of this capacity, with a byte written on each of its pages.
fn touched(size: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(size);
    for byte in bytes.spare_capacity_mut().iter_mut().step_by(4096) {
        byte.write(1);
    }
    std::hint::black_box(bytes)
}
