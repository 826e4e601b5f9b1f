//! Runs each workload as a whole process.

use std::collections::BTreeMap;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use workloads::{CHECKSUM, Rng};

use crate::Contender;

/// One run of one workload on one allocator.
#[derive(Clone)]
pub struct Sample {
    pub seconds: f64,
    pub figures: BTreeMap<String, f64>,
}

/// A workload's samples, for each contender.
pub struct Row {
    pub workload: &'static str,
    pub samples: Vec<Vec<Sample>>,
}

/// Goes round the workloads `runs` times, so that a noisy minute falls on all of them alike.
pub fn all(
    contenders: &[Contender],
    workloads: &[&'static str],
    threads: Option<usize>,
    runs: usize,
) -> Result<Vec<Row>> {
    let empty = |&workload| Row { workload, samples: vec![Vec::new(); contenders.len()] };
    let mut rows: Vec<_> = workloads.iter().map(empty).collect();
    let mut checksums = BTreeMap::new();
    let (mut order, mut rng) = (Vec::from_iter(contenders.iter().enumerate()), Rng::new(1));
    for run in 1..=runs {
        eprintln!("run {run} of {runs}");
        for Row { workload, samples } in &mut rows {
            rng.shuffle(&mut order);
            for &(column, contender) in &order {
                let name = contender.name;
                let (sample, checksum) = once(contender, workload, threads)
                    .with_context(|| format!("{workload} on {name}"))?;
                let (first, expected) = *checksums.entry(*workload).or_insert((name, checksum));
                ensure!(
                    checksum == expected,
                    "{workload}: the checksum is {checksum} on {name}, and was {expected} on {first}"
                );
                samples[column].push(sample);
            }
        }
    }
    Ok(rows)
}

fn once(contender: &Contender, workload: &str, threads: Option<usize>) -> Result<(Sample, u64)> {
    let mut command = Command::new(&contender.binary);
    command.arg(workload).args(threads.map(|count| count.to_string()));
    let start = Instant::now();
    let output = command.stderr(Stdio::inherit()).output()?;
    let seconds = start.elapsed().as_secs_f64();
    ensure!(output.status.success(), "the process ended with {}", output.status);

    let (mut figures, mut checksum) = (BTreeMap::new(), None);
    for line in str::from_utf8(&output.stdout)?.lines() {
        match line.rsplit_once(": ").with_context(|| format!("`{line}` is not a figure"))? {
            (CHECKSUM, value) => checksum = Some(value.parse()?),
            (label, value) => _ = figures.insert(label.to_owned(), value.parse()?),
        }
    }
    Ok((Sample { seconds, figures }, checksum.context("it printed no checksum")?))
}
