//! What budgets cost: a service's time with one for each request, and the calls on their own.
//!
//! `budgets [RUNS]` prints the tables. `budgets PATTERN WAY` runs one cell once, for a profiler.

mod calls;
mod patterns;

use std::process::Command;
use std::time::Instant;
use std::{array, env};

use anyhow::{Context, Result, ensure};
use patterns::Opener;
use workloads::Rng;

#[global_allocator]
static HEAP: millpond::HostHeap = millpond::HostHeap;

type Pattern = (&'static str, fn(Opener) -> u64);

const PATTERNS: [Pattern; 2] = [("server", patterns::server), ("json", patterns::json)];
/// The second is the first again, so its distance from 1 is the noise.
const WAYS: [(&str, Opener); 4] = [
    ("none", None),
    ("control", None),
    ("child", Some(patterns::child)),
    ("admitted", Some(patterns::admitted)),
];
const DEFAULT_RUNS: usize = 40;

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The seconds of each way. Each has a process of its own, since one budget changes every call.
fn take_turns(pattern: &str, rng: &mut Rng) -> Result<[f64; WAYS.len()]> {
    let (mut seconds, mut checksums) = ([0.0; WAYS.len()], Vec::new());
    let mut order: [usize; WAYS.len()] = array::from_fn(|index| index);
    rng.shuffle(&mut order);
    for way in order {
        let start = Instant::now();
        let output = Command::new(env::current_exe()?).args([pattern, WAYS[way].0]).output()?;
        seconds[way] = start.elapsed().as_secs_f64();
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        checksums.push(output.stdout);
    }
    ensure!(checksums.iter().all(|it| *it == checksums[0]), "{pattern}: the checksums differ");
    Ok(seconds)
}

fn print_services(runs: usize) -> Result<()> {
    println!(
        "| Time, relative to no budget | control | `child` | `try_admit` |\n|---|--:|--:|--:|"
    );
    let mut rng = Rng::new(1);
    for (pattern, _) in PATTERNS {
        let turns = (0..runs).map(|_| take_turns(pattern, &mut rng)).collect::<Result<Vec<_>>>()?;
        let ratio = |way: usize| median(turns.iter().map(|turn| turn[way] / turn[0]).collect());
        println!("| `{pattern}` | {:.3} | {:.3} | {:.3} |", ratio(1), ratio(2), ratio(3));
    }
    Ok(())
}

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    if let [pattern, way] = &arguments[..] {
        let pattern = PATTERNS.iter().find(|it| it.0 == pattern).context("no such pattern")?;
        let way = WAYS.iter().find(|it| it.0 == way).context("no such way")?;
        println!("{}", pattern.1(way.1));
        return Ok(());
    }
    let runs = arguments.first().map_or(Ok(DEFAULT_RUNS), |runs| runs.parse());
    let runs = runs.ok().filter(|&runs| runs != 0).context("usage: budgets [RUNS]")?;
    print_services(runs)?;
    calls::print_allocations();
    calls::print_budget_calls();
    Ok(())
}
