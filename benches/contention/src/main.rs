//! Counts what the threads of the `cores` suite share, as on a machine with a core for each.

mod machine;
mod sharing;

use std::process::Command;

use anyhow::{Context, Result, ensure};
use workloads::{SUITES, Workload};

use sharing::Sharing;

const THREADS: [usize; 2] = [16, 64];
const USAGE: &str = "usage: contention [WORKLOAD THREADS]";

fn main() -> Result<()> {
    let suite = SUITES.iter().find(|suite| suite.is_swept).context("there is no such suite")?;
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [] => table(suite.workloads),
        [name, threads] => {
            let known = suite.workloads.iter().find(|(known, _)| known == name);
            let (_, run) = known.with_context(|| format!("`{name}` is not in `cores`\n{USAGE}"))?;
            let most = core::writes::MOST_THREADS / 2;
            let is_sound = threads.parse().is_ok_and(|count| (1..=most).contains(&count));
            ensure!(is_sound, "THREADS is a number from 1 to {most}, not `{threads}`");
            let sharing = Sharing::of(core::writes::during(|| _ = run()));
            println!("| {name} | {threads} | {} |", sharing.cells(machine::calls()));
            Ok(())
        }
        _ => anyhow::bail!(USAGE),
    }
}

/// The heap reads the number of processors once, so each row is a process.
fn table(workloads: &[Workload]) -> Result<()> {
    println!("| Workload | Threads | {} |", Sharing::HEADINGS.join(" | "));
    println!("|---|--:|{}", "--:|".repeat(Sharing::HEADINGS.len()));
    for (name, _) in workloads {
        for threads in THREADS.map(|count| count.to_string()) {
            let mut row = Command::new(std::env::current_exe()?);
            let status = row.args([name, &*threads]).env(machine::CPUS, &threads).status()?;
            ensure!(status.success(), "{name} on {threads} threads ended with {status}");
        }
    }
    Ok(())
}
