//! Times a warm `cuMemAllocAsync` with its `cuMemFreeAsync` through the hook, on device 0, on one
//! thread and on a thread for each core.

use millpond::DeviceHeap;
use millpond::device::cudarc::driver::{CudaContext, CudaStream, DriverError, result};
use std::error::Error;
use std::process::ExitCode;
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Instant;

const RUNS: usize = 9;
const PAIRS: u32 = 200_000;
const SIZES: [usize; 3] = [512, 64 << 10, 2 << 20];

type MakeStream = fn(&Arc<CudaContext>) -> Result<Arc<CudaStream>, DriverError>;

const STREAMS: [(&str, MakeStream); 3] = [
    ("Per-thread", |context| Ok(context.per_thread_stream())),
    ("Created", CudaContext::new_stream),
    ("Legacy", |context| Ok(context.default_stream())),
];

/// The median run, in nanoseconds for each pair. All the threads of `barrier` start each together.
fn time(stream: &CudaStream, size: usize, barrier: &Barrier) -> f64 {
    let raw = stream.cu_stream();
    // SAFETY: the stream is valid, and each block is freed once and never used.
    let pair = || unsafe { result::free_async(result::malloc_async(raw, size)?, raw) };
    let mut runs = [(); RUNS].map(|()| {
        stream.synchronize().expect("the stream failed");
        barrier.wait();
        let start = Instant::now();
        (0..PAIRS).for_each(|_| pair().expect("a pair failed"));
        start.elapsed().as_secs_f64() * 1e9 / f64::from(PAIRS)
    });
    runs.sort_by(f64::total_cmp);
    runs[RUNS / 2]
}

/// The slowest thread's time.
fn time_on_each(streams: &[Arc<CudaStream>], size: usize) -> f64 {
    let barrier = &Barrier::new(streams.len());
    thread::scope(|scope| {
        let spawn = |stream| scope.spawn(move || time(Arc::as_ref(stream), size, barrier));
        let threads: Vec<_> = streams.iter().map(spawn).collect();
        threads.into_iter().map(|it| it.join().expect("a thread failed")).fold(0.0, f64::max)
    })
}

fn main() -> ExitCode {
    run()
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run() -> Result<(), Box<dyn Error>> {
    millpond_cudarc::install()?;
    let context = CudaContext::new(0)?;
    let cores = thread::available_parallelism()?.get();
    println!("{}, nanoseconds a pair\n\n| Stream | Threads | {SIZES:?} bytes |", context.name()?);
    for (name, make) in STREAMS {
        // Threads on the legacy stream share it.
        for threads in if name == "Legacy" { vec![1] } else { vec![1, cores] } {
            let streams = (0..threads).map(|_| make(&context)).collect::<Result<Vec<_>, _>>()?;
            let times = SIZES.map(|size| time_on_each(&streams, size));
            println!("| {name} | {threads} | {times:.0?} |");
        }
    }
    println!("\n{}", DeviceHeap::get()?.stats());
    Ok(())
}
