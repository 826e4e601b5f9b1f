//! Builds the workloads once for each allocator, runs them in turn, and prints Markdown tables.

mod measure;
mod options;
mod tables;

use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};

use options::Options;

const OURS: &str = "millpond";
const PEERS: [&str; 4] = ["glibc", "jemalloc", "mimalloc", "snmalloc"];
/// millpond with its profiler on. It runs only when `--peers` names it.
const PROFILED: &str = "profiled";

/// One column of the tables.
struct Contender {
    name: &'static str,
    binary: PathBuf,
}

fn main() -> ExitCode {
    match compare() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn compare() -> Result<()> {
    let Some(options) = Options::from_command_line()? else {
        println!("{}", options::usage());
        return Ok(());
    };
    let mut contenders = build(&options)?;
    let Some(suite) = options.suite else {
        contenders.iter().for_each(|contender| println!("{}", contender.binary.display()));
        return Ok(());
    };
    let baseline =
        contenders.iter().position(|it| it.name == "mimalloc").unwrap_or(contenders.len() - 1);
    if suite.timed {
        // The same binary again: how far it is from the baseline is the noise of this run.
        contenders.push(Contender { name: "control", binary: contenders[baseline].binary.clone() });
    }
    let runs = options.runs.unwrap_or(suite.default_runs);
    let columns: Vec<_> = contenders.iter().map(|contender| contender.name).collect();
    println!("Suite `{}`, profile `{}`, runs of each: {runs}.", suite.name, options.profile);
    let sweep = options.threads.iter().copied().map(Some).collect();
    for threads in if suite.is_swept { sweep } else { vec![None] } {
        let rows = measure::all(&contenders, &options.workloads, threads, runs)?;
        let tables = if suite.timed {
            tables::timed(&rows, baseline, columns[baseline])
        } else {
            tables::reported(&rows)
        };
        threads.inspect(|count| println!("\nThreads: {count}."));
        tables.iter().for_each(|table| print!("\n{}", table.markdown(&columns)));
    }
    Ok(())
}

/// Builds a binary for each allocator, in the target directory that this program is in.
fn build(options: &Options) -> Result<Vec<Contender>> {
    let this = std::env::current_exe()?;
    let target = this.ancestors().nth(2).context("start this program with `cargo run`")?;
    // One build for each, so that no feature reaches another's binary.
    let build_one = |name: &'static str| {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["build", "--quiet", "--profile", options.profile, "--bin", name]);
        cargo.args(["--manifest-path", concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml")]);
        cargo.arg("--target-dir").arg(target);
        // Without it, snmalloc keeps its debug checks in a release build.
        cargo.env("CXXFLAGS", std::env::var("CXXFLAGS").unwrap_or_default() + " -DNDEBUG");
        if !matches!(name, "glibc" | OURS) {
            cargo.args(["--features", name]);
        }
        eprintln!("building {name}");
        ensure!(
            cargo.status().context("cannot start cargo")?.success(),
            "the build failed; the peers need make and C and C++ compilers, `--peers glibc` does not"
        );
        Ok(Contender { name, binary: target.join(options.profile).join(name) })
    };
    options.peers.iter().copied().chain([OURS]).map(build_one).collect()
}
