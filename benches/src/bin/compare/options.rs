//! The command line.

use std::num::NonZeroUsize;

use anyhow::{Context, Result, bail};
use lexopt::prelude::*;
use workloads::{SUITES, Suite};

use crate::{PEERS, PROFILED};

pub struct Options {
    /// `None` asks for the binaries alone.
    pub suite: Option<&'static Suite>,
    pub workloads: Vec<&'static str>,
    pub peers: Vec<&'static str>,
    pub runs: Option<usize>,
    /// For a suite that is run with several numbers of threads.
    pub threads: Vec<usize>,
    pub profile: &'static str,
}

impl Options {
    /// `None` asks for help.
    pub fn from_command_line() -> Result<Option<Self>> {
        let (mut words, mut peers, mut runs) = (Vec::new(), PEERS.to_vec(), None);
        let (mut profile, mut threads) = ("release", doubling_to_the_cores()?);
        let mut parser = lexopt::Parser::from_env();
        while let Some(argument) = parser.next()? {
            match argument {
                Value(word) => words.push(word.string()?),
                Long("peers") => {
                    let list = parser.value()?.string()?;
                    let known = [&PEERS[..], &[PROFILED]].concat();
                    peers = choose("peer", &known, list.split(',').filter(|it| *it != "none"))?;
                }
                Long("runs") => {
                    let count = parser.value()?.parse::<NonZeroUsize>();
                    runs = Some(count.ok().context("--runs takes a number from 1 up")?.get());
                }
                Long("threads") => {
                    let list = parser.value()?.string()?;
                    let counts = list.split(',').map(|it| it.trim().parse().map(NonZeroUsize::get));
                    let counts = counts.collect::<Result<_, _>>().ok();
                    threads =
                        counts.context("--threads takes numbers from 1 up, such as 1,4,16")?;
                }
                Long("lto") => profile = "lto",
                Long("help") | Short('h') => return Ok(None),
                _ => bail!("{}\n\n{}", argument.unexpected(), usage()),
            }
        }
        let Some((first, names)) = words.split_first() else {
            bail!("name a suite\n\n{}", usage())
        };
        let suite = SUITES.iter().find(|suite| suite.name == first);
        let workloads = match suite {
            Some(suite) if names.is_empty() => names_in(suite),
            Some(suite) => choose("workload", &names_in(suite), names.iter().map(|it| &**it))?,
            None if first == "build" && names.is_empty() => Vec::new(),
            None => bail!("there is no suite `{first}`\n\n{}", usage()),
        };
        Ok(Some(Self { suite, workloads, peers, runs, threads, profile }))
    }
}

pub fn usage() -> String {
    let suites = SUITES.iter().map(|it| format!("\n  {:<10} {}", it.name, names_in(it).join(" ")));
    format!(
        "usage: compare SUITE [WORKLOAD...] [--peers {},{PROFILED}|none] [--runs N] [--lto]\n       \
         compare cores [WORKLOAD...] [--threads N,N...] [...]\n       \
         compare build [--peers ...] [--lto]\n\nsuites and their workloads:{}",
        PEERS.join(","),
        suites.collect::<String>()
    )
}

fn doubling_to_the_cores() -> Result<Vec<usize>> {
    let cores = std::thread::available_parallelism()?.get();
    Ok((0..).map(|power| 1 << power).take_while(|&count| count < cores).chain([cores]).collect())
}

fn names_in(suite: &Suite) -> Vec<&'static str> {
    suite.workloads.iter().map(|(name, _)| *name).collect()
}

/// Those of `known` that are wanted, once each and in their usual order.
fn choose<'a>(
    kind: &str,
    known: &[&'static str],
    wanted: impl Iterator<Item = &'a str>,
) -> Result<Vec<&'static str>> {
    let wanted: Vec<_> = wanted.collect();
    if let Some(unknown) = wanted.iter().find(|name| !known.contains(name)) {
        bail!("there is no {kind} `{unknown}`; choose from {}", known.join(", "));
    }
    Ok(known.iter().copied().filter(|name| wanted.contains(name)).collect())
}
