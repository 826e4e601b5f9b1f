//! Replays a trace of allocations through the real `DeviceHeap` on a simulated device.
//!
//! ```sh
//! cargo run --release --features cuda --example replay -- examples/replay/mlp.trace --min-capacity
//! ```

mod trace;

use millpond::device::{Backing, DeviceError, SimulatedCounts, SimulatedDevice};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;
use trace::{Event, Trace};

const USAGE: &str = "usage: replay TRACE [--min-capacity] [--vmm]
  --min-capacity  also find the smallest card that completes the trace, to 0.1%
  --vmm           map memory instead of allocating segments";

/// A card that never fills.
const ROOMY: usize = 1 << 56;

struct Outcome {
    /// Without the waits at the ends of steps, which are the trace's own.
    counts: SimulatedCounts,
    /// The driver allocations made before each step.
    marks: Vec<u64>,
}

enum Failure {
    Refused { line: usize, error: DeviceError },
    Unordered(String),
}

impl Failure {
    fn message(self) -> String {
        match self {
            Self::Refused { line, error } => format!("line {line}: {error}"),
            Self::Unordered(violation) => format!("the simulated device objects: {violation}"),
        }
    }
}

fn replay(trace: &Trace, capacity: usize, backing: Backing) -> Result<Outcome, Failure> {
    let device = SimulatedDevice::with_backing(capacity, backing);
    device.heap().set_limit(None);
    // No other thread could free anything.
    device.heap().set_retry(Duration::ZERO);
    let stream = device.heap().default_stream();
    let (mut buffers, mut marks, mut own_waits) = (Vec::new(), Vec::new(), 0);
    let result = trace.events.iter().try_for_each(|&(line, event)| {
        match event {
            Event::Allocate { bytes } => {
                let buffer = stream.zeros::<u8>(bytes);
                buffers.push(Some(buffer.map_err(|error| Failure::Refused { line, error })?));
            }
            Event::Free { buffer } => buffers[buffer] = None,
            // A step ends when the host reads its result. Until then all its work stays queued.
            Event::Step => {
                let before = device.counts().waits;
                stream.synchronize().map_err(|error| Failure::Refused { line, error })?;
                own_waits += device.counts().waits - before;
                marks.push(device.counts().driver_allocs);
            }
        }
        Ok(())
    });
    let mut counts = device.counts();
    counts.waits -= own_waits;
    drop(buffers);
    device.heap().trim();
    match device.violations().into_iter().next() {
        Some(violation) => Err(Failure::Unordered(violation)),
        None => result.map(|()| Outcome { counts, marks }),
    }
}

/// Completion is not monotonic in the capacity, so this is a boundary: a card of this size
/// completes the trace, and one that is at most 0.1% smaller does not.
fn min_capacity(trace: &Trace, enough: usize, backing: Backing) -> Result<usize, Failure> {
    let completes = |capacity| match replay(trace, capacity, backing) {
        Err(Failure::Refused { error: DeviceError::OutOfMemory(_), .. }) => Ok(false),
        result => result.map(|_| true),
    };
    let (mut low, mut high) = (trace.peak_live.saturating_sub(1), enough);
    // The heap places blocks differently on a card that is nearly full.
    while !completes(high)? {
        (low, high) = (high, high + high / 16 + 1);
    }
    while high - low > (high / 1000).max(1) {
        let middle = low + (high - low) / 2;
        if completes(middle)? { high = middle } else { low = middle }
    }
    Ok(high)
}

fn summary(trace: &Trace, backing: Backing, bisect: bool) -> Result<String, Failure> {
    let Outcome { counts, marks } = replay(trace, ROOMY, backing)?;
    let SimulatedCounts { peak_reserved, driver_allocs, driver_time, waits, .. } = counts;
    let late = marks.last().map_or(0, |before| driver_allocs - before);
    let mut text = format!(
        "{} steps, {late} driver allocations in the last\n\
         {:.1} ms of modelled driver time, {waits} waits for the GPU\n\
         peak_live={} peak_reserved={peak_reserved} driver_allocs={driver_allocs}",
        marks.len(),
        driver_time.as_secs_f64() * 1e3,
        trace.peak_live
    );
    if bisect {
        text += &format!(" min_capacity={}", min_capacity(trace, peak_reserved, backing)?);
    }
    Ok(text)
}

fn run() -> Result<String, String> {
    let (mut path, mut backing, mut bisect) = (None, Backing::Segments, false);
    for argument in std::env::args_os().skip(1) {
        match argument.to_string_lossy().as_ref() {
            "--vmm" => backing = Backing::Mapped,
            "--min-capacity" => bisect = true,
            "--help" | "-h" => return Ok(USAGE.into()),
            word if word.starts_with('-') || path.is_some() => {
                return Err(format!("unexpected argument {word}\n{USAGE}"));
            }
            _ => path = Some(PathBuf::from(&argument)),
        }
    }
    let path = path.ok_or(USAGE)?;
    let in_file = |problem: String| format!("{}: {problem}", path.display());
    let file = std::fs::read(&path).map_err(|error| in_file(error.to_string()))?;
    let trace = Trace::parse(&file).map_err(|error| in_file(error.to_string()))?;
    summary(&trace, backing, bisect).map_err(|failure| in_file(failure.message()))
}

fn main() -> ExitCode {
    match run() {
        Ok(text) => println!("{text}"),
        Err(message) => {
            eprintln!("{message}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trackers_log_replays_to_the_same_peaks() {
        let device = SimulatedDevice::with_backing(ROOMY, Backing::Segments);
        let (gpu, mut log) = (device.heap(), Vec::new());
        gpu.tracker().start();
        let buffer = |size| gpu.default_stream().zeros::<u8>(size).unwrap();
        let _kept = [700, 30 << 20, 5 << 20].map(|size| (buffer(size), buffer(2 * size)).0);
        gpu.tracker().write_trace(&mut log).unwrap();

        let trace = Trace::parse(&log).unwrap();
        let replayed = replay(&trace, ROOMY, Backing::Segments).ok().unwrap().counts;
        assert_eq!(trace.peak_live, gpu.tracker().totals().peak_requested);
        assert_eq!(replayed.peak_reserved, gpu.stats().max_bytes_held);
    }

    #[test]
    fn a_trace_from_the_first_release_replays() {
        let trace = Trace::parse(include_bytes!("written-by-0.1.0.trace")).unwrap();
        // As that release's tracker counted them.
        assert_eq!((trace.events.len(), trace.peak_live), (7 + 6, 38_797_612));
        for backing in [Backing::Segments, Backing::Mapped] {
            let counts = replay(&trace, ROOMY, backing).ok().unwrap().counts;
            assert!(counts.peak_reserved >= trace.peak_live && counts.waits == 0, "{counts:?}");
        }
    }

    #[test]
    fn the_smallest_card_completes_the_sample_and_a_smaller_one_does_not() {
        let trace = Trace::parse(include_bytes!("mlp.trace")).unwrap();
        let smallest = min_capacity(&trace, 1 << 36, Backing::Mapped).ok().unwrap();
        assert!(replay(&trace, smallest, Backing::Mapped).is_ok() && smallest >= trace.peak_live);
        assert!(replay(&trace, smallest - smallest / 500, Backing::Mapped).is_err());
    }
}
