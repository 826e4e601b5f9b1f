//! Runs each program as a whole process.

use std::collections::BTreeMap;
use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Read};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use workloads::{PEAK, Rng};

use crate::Contender;
use crate::programs::Program;

const OUTPUT: &str = "output";

pub struct Sample {
    pub seconds: f64,
    pub figures: BTreeMap<String, f64>,
}

/// A program's samples, for each contender.
pub struct Row {
    pub workload: &'static str,
    pub samples: Vec<Vec<Sample>>,
}

/// Goes round the programs `runs` times, so that a noisy minute falls on all of them alike.
pub fn all(contenders: &[Contender], programs: &[&Program], runs: usize) -> Result<Vec<Row>> {
    let columns = || contenders.iter().map(|_| Vec::new()).collect();
    let mut rows: Vec<_> =
        programs.iter().map(|it| Row { workload: it.name, samples: columns() }).collect();
    let mut outputs = BTreeMap::new();
    let (mut order, mut rng) = (Vec::from_iter(0..contenders.len()), Rng::new(1));
    for run in 1..=runs {
        eprintln!("run {run} of {runs}");
        for (program, row) in programs.iter().zip(&mut rows) {
            rng.shuffle(&mut order);
            for &column in &order {
                let what = format!("{} on {}", program.name, contenders[column].name);
                row.samples[column].push(once(&contenders[column], program).context(what.clone())?);
                let output = hash_of_output()?;
                let first = outputs.entry(program.name).or_insert((what.clone(), output));
                ensure!(output == first.1, "{what} gave another output than {}", first.0);
            }
        }
    }
    Ok(rows)
}

fn once(contender: &Contender, program: &Program) -> Result<Sample> {
    let mut command = Command::new(program.command[0]);
    command.args(&program.command[1..]).env_remove("LD_PRELOAD");
    command.envs(contender.library.iter().map(|library| ("LD_PRELOAD", library)));
    command.envs([("PYTHONHASHSEED", "0"), ("PERL_HASH_SEED", "0"), ("LC_ALL", "C")]);
    // The loader's complaint about a library is part of the output, and so is noticed.
    let output = File::create(OUTPUT)?;
    command.stdout(output.try_clone()?).stderr(output.try_clone()?);
    let start = Instant::now();
    let child = match program.client {
        Some(client) => client(&mut command, output)?,
        None => command.spawn().with_context(|| format!("cannot start {}", program.command[0]))?,
    };
    let (status, peak_kib) = wait(child)?;
    let seconds = start.elapsed().as_secs_f64();
    ensure!(status.success(), "it ended with {status}; see benches/target/preload/{OUTPUT}");
    Ok(Sample { seconds, figures: [(PEAK.to_owned(), peak_kib / 1024.0)].into() })
}

/// The peak is that of the largest process, where the program starts others.
fn wait(child: Child) -> io::Result<(ExitStatus, f64)> {
    // SAFETY: a `rusage` is plain integers.
    let (mut status, mut usage) = (0, unsafe { std::mem::zeroed::<libc::rusage>() });
    // SAFETY: the kernel writes one of each.
    match unsafe { libc::wait4(child.id() as i32, &mut status, 0, &mut usage) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok((ExitStatus::from_raw(status), usage.ru_maxrss as f64)),
    }
}

/// In small steps, since a child's peak is never less than this process's.
fn hash_of_output() -> io::Result<u64> {
    let (mut file, mut hasher, mut buffer) = (File::open(OUTPUT)?, DefaultHasher::new(), [0; 8192]);
    while let count @ 1.. = file.read(&mut buffer)? {
        hasher.write(&buffer[..count]);
    }
    Ok(hasher.finish())
}
