//! The device heap's own time for a warm allocate-and-drop, on the simulated device.

use std::hint::black_box;
use std::sync::Barrier;
use std::thread;
use std::time::Instant;

use millpond::device::{DeviceError, SimulatedDevice, Stream};
use workloads::Rng;

const LIVE: usize = 10_000;
const PAIRS: usize = 100_000;
const RUNS: usize = 15;
const RUNS_ON_THREADS: usize = 41;
const SIX_SIZES: [usize; 6] = [256, 4 << 10, 300_000, 2 << 20, 5 << 20, 16 << 20];

fn main() -> Result<(), DeviceError> {
    on_one_thread()?;
    on_several_threads()
}

fn varied_sizes(rng: &mut Rng) -> Vec<usize> {
    (0..4096).map(|_| (1 << 20) + rng.size(20, 22)).collect()
}

/// Nanoseconds for each pair.
fn time_pairs(stream: &Stream, sizes: &[usize]) -> Result<f64, DeviceError> {
    let start = Instant::now();
    for &size in sizes.iter().cycle().take(PAIRS) {
        // SAFETY: the buffer is never read.
        drop(unsafe { stream.uninit::<u8>(black_box(size)) }?);
    }
    Ok(start.elapsed().as_secs_f64() * 1e9 / PAIRS as f64)
}

/// Gives each stream a thread. Returns their time together, and that over the slowest one's time
/// alone just before: a core of a virtual machine can be slower than another for seconds on end.
fn time_together(streams: &[Stream], sizes: &[usize]) -> Result<[f64; 2], DeviceError> {
    let barrier = Barrier::new(streams.len());
    let cores = core_affinity::get_core_ids().unwrap_or_default();
    let run = |own: usize| {
        // On a busy machine the scheduler would often put them on one core.
        cores.get(own).copied().map(core_affinity::set_for_current);
        let mut alone = Ok(0.0);
        for turn in 0..streams.len() {
            if turn == own {
                alone = time_pairs(&streams[own], sizes);
            }
            barrier.wait();
        }
        let start = Instant::now();
        time_pairs(&streams[own], sizes)?;
        alone.map(|alone| (alone, [start, Instant::now()]))
    };
    let runs = thread::scope(|scope| {
        let runs: Vec<_> = (0..streams.len()).map(|own| scope.spawn(move || run(own))).collect();
        let runs = runs.into_iter().map(|run| run.join().expect("a run does not panic"));
        runs.collect::<Result<Vec<_>, _>>()
    })?;
    // From the first start to the last end, so that threads which took turns count as slow.
    let mut moments: Vec<_> = runs.iter().flat_map(|run| run.1).collect();
    moments.sort();
    let together = (moments[moments.len() - 1] - moments[0]).as_secs_f64() * 1e9 / PAIRS as f64;
    Ok([together, together / runs.iter().map(|run| run.0).fold(0.0, f64::max)])
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn on_several_threads() -> Result<(), DeviceError> {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    println!("\nA stream for each thread, on {cores} cores. The control has a heap for each.");
    println!("Medians of {RUNS_ON_THREADS} runs.\n");
    println!("| Size | Threads | ns for each pair | Over one thread | Control |");
    println!("|--:|--:|--:|--:|--:|");
    let new_heap = || SimulatedDevice::new(80 << 30).heap();
    let new_each_time = varied_sizes(&mut Rng::new(1));
    let patterns: [(&str, &[usize]); 3] = [
        ("512 B", &[512]),
        ("six sizes in turn", &SIX_SIZES),
        ("2 to 5 MiB, new each time", &new_each_time),
    ];
    for (pattern, sizes) in patterns {
        for threads in [2, 4, 8, 16].into_iter().filter(|&threads| threads <= cores) {
            let (heap, mut shared, mut apart) = (new_heap(), Vec::new(), Vec::new());
            for _ in 0..threads {
                shared.push(heap.new_stream()?);
                apart.push(new_heap().new_stream()?);
            }
            let mut columns = [(); 3].map(|()| Vec::new());
            for _ in 0..RUNS_ON_THREADS {
                let [time, ratio] = time_together(&shared, sizes)?;
                let [_, control] = time_together(&apart, sizes)?;
                columns.iter_mut().zip([time, ratio, control]).for_each(|(all, it)| all.push(it));
            }
            let [time, ratio, control] = columns.map(median);
            println!("| {pattern} | {threads} | {time:.0} | {ratio:.2} | {control:.2} |");
        }
    }
    Ok(())
}

fn on_one_thread() -> Result<(), DeviceError> {
    println!("With {LIVE} buffers of 256 B to 4 MiB live. The fastest of {RUNS} runs.\n");
    println!(
        "| Stream | Size | ns for each pair | Driver calls for each pair |\n|---|--:|--:|--:|"
    );
    for name in ["default", "new"] {
        let device = SimulatedDevice::new(80 << 30);
        let heap = device.heap();
        let stream = if name == "new" { heap.new_stream()? } else { heap.default_stream() };
        // SAFETY: no buffer is ever read.
        let allocate = |size| unsafe { stream.uninit::<u8>(size) };
        // Every other buffer is dropped, so that the free ranges are many too.
        let mut rng = Rng::new(1);
        let all =
            (0..2 * LIVE).map(|_| allocate(rng.size(8, 22))).collect::<Result<Vec<_>, _>>()?;
        let live: Vec<_> = all.into_iter().step_by(2).collect();
        let new_each_time = varied_sizes(&mut rng);
        let patterns: [(&str, &[usize]); 5] = [
            ("512 B", &[512]),
            ("1 MiB", &[1 << 20]),
            ("64 MiB", &[64 << 20]),
            ("six sizes in turn", &SIX_SIZES),
            ("2 to 5 MiB, new each time", &new_each_time),
        ];
        for (pattern, sizes) in patterns {
            time_pairs(&stream, sizes)?;
            let (calls, mut fastest) = (device.counts().driver_calls, f64::MAX);
            for _ in 0..RUNS {
                fastest = fastest.min(time_pairs(&stream, sizes)?);
            }
            let calls = (device.counts().driver_calls - calls) as f64 / (RUNS * PAIRS) as f64;
            println!("| {name} | {pattern} | {fastest:.0} | {calls} |");
        }
        drop(live);
    }
    Ok(())
}
