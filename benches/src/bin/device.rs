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
const SIX_SIZES: [usize; 6] = [256, 4 << 10, 300_000, 2 << 20, 5 << 20, 16 << 20];

fn main() -> Result<(), DeviceError> {
    on_one_thread()?;
    on_several_threads()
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

/// The slowest thread's time, with a thread for each stream.
fn time_together(streams: &[Stream], sizes: &[usize]) -> Result<f64, DeviceError> {
    let barrier = Barrier::new(streams.len());
    let run = |stream| {
        barrier.wait();
        time_pairs(stream, sizes)
    };
    thread::scope(|scope| {
        let runs: Vec<_> = streams.iter().map(|it| scope.spawn(move || run(it))).collect();
        let mut times = runs.into_iter().map(|run| run.join().expect("a run does not panic"));
        times.try_fold(0.0, |slowest: f64, time| Ok(slowest.max(time?)))
    })
}

fn on_several_threads() -> Result<(), DeviceError> {
    let cores = thread::available_parallelism().map_or(1, usize::from);
    println!("\nA stream for each thread, on {cores} cores. The control has a heap for each.\n");
    println!("| Size | Threads | ns for each pair | Over one thread | Control |");
    println!("|--:|--:|--:|--:|--:|");
    let new_heap = || SimulatedDevice::new(80 << 30).heap();
    for (pattern, sizes) in [("512 B", &[512][..]), ("six sizes in turn", &SIX_SIZES)] {
        for threads in [2, 4, 8, 16].into_iter().filter(|&threads| threads <= cores) {
            let (heap, mut shared, mut apart) = (new_heap(), Vec::new(), Vec::new());
            for _ in 0..threads {
                shared.push(heap.new_stream()?);
                apart.push(new_heap().new_stream()?);
            }
            let mut fastest = [f64::MAX; 3];
            for _ in 0..RUNS {
                for (fastest, streams) in fastest.iter_mut().zip([&shared[..1], &shared, &apart]) {
                    *fastest = fastest.min(time_together(streams, sizes)?);
                }
            }
            let [alone, shared, apart] = fastest;
            let (ratio, control) = (shared / alone, apart / alone);
            println!("| {pattern} | {threads} | {shared:.0} | {ratio:.2} | {control:.2} |");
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
        let new_each_time: Vec<_> = (0..4096).map(|_| (1 << 20) + rng.size(20, 22)).collect();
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
