//! Runs real programs with each allocator preloaded, and prints Markdown tables.

mod libraries;
mod measure;
mod programs;
mod redis;
#[allow(dead_code, reason = "`compare` has more kinds of table")]
#[path = "../compare/tables.rs"]
mod tables;

use std::fs;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use lexopt::prelude::*;

use programs::PROGRAMS;

const USAGE: &str =
    "usage: preload [PROGRAM...] [--runs N] [--peers LIST|none] [--with NAME=LIBRARY]...";

/// One column of the tables.
struct Contender {
    name: String,
    library: Option<PathBuf>,
}

impl Contender {
    fn new(name: &str, library: impl Into<Option<PathBuf>>) -> Self {
        Self { name: name.into(), library: library.into() }
    }
}

fn main() -> Result<()> {
    let (mut programs, mut runs, mut others) = (Vec::new(), 7, Vec::new());
    let mut peers = libraries::PEERS.join(",");
    let mut parser = lexopt::Parser::from_env();
    while let Some(argument) = parser.next()? {
        match argument {
            Value(name) => programs.push(programs::named(&name.string()?)?),
            Long("runs") => runs = parser.value()?.parse::<NonZeroUsize>()?.get(),
            Long("peers") => peers = parser.value()?.string()?,
            Long("with") => others.push(other(&parser.value()?.string()?)?),
            _ => bail!("{}\n\n{USAGE}", argument.unexpected()),
        }
    }
    if programs.is_empty() {
        programs.extend(&PROGRAMS);
    }
    let this = std::env::current_exe()?;
    let target = this.ancestors().nth(2).context("start this program with `cargo run`")?;
    let folder = target.join("preload");
    fs::create_dir_all(&folder)?;

    let mut contenders = vec![Contender::new("none", None)];
    for name in peers.split(',').map(str::trim).filter(|name| *name != "none") {
        contenders.push(Contender::new(name, libraries::peer(name, &folder)?));
    }
    contenders.extend(others);
    contenders.push(Contender::new("millpond", libraries::millpond()?));
    let baseline = contenders.iter().position(|it| it.name == "mimalloc").unwrap_or(0);
    // The baseline again: how far it is from itself is the noise of this run.
    contenders.push(Contender::new("control", contenders[baseline].library.clone()));

    std::env::set_current_dir(&folder)?;
    programs::write_inputs()?;
    let rows = measure::all(&contenders, &programs, runs)?;
    let columns: Vec<_> = contenders.iter().map(|contender| &*contender.name).collect();
    println!("Preloaded, runs of each: {runs}. Every run of a program gave the same output.");
    for table in tables::timed(&rows, baseline, columns[baseline]) {
        print!("\n{}", table.markdown(&columns));
    }
    Ok(())
}

fn other(text: &str) -> Result<Contender> {
    let (name, path) = text.split_once('=').context("--with takes NAME=LIBRARY")?;
    let library = fs::canonicalize(path).with_context(|| format!("cannot find {path}"))?;
    Ok(Contender::new(name, library))
}
