//! An allocation and its free: the heap, beside `cuMemAlloc` and a tuned `cuMemAllocAsync`.

use anyhow::{Context, Result};
use cudarc::driver::result;
use millpond::DeviceHeap;
use std::time::Instant;

const RUNS: usize = 5;
const PAIRS: usize = 200;

/// The fastest run, in nanoseconds for each pair. The first run is also the warm-up.
fn time(
    mut pair: impl FnMut() -> Result<()>,
    mut settle: impl FnMut() -> Result<()>,
) -> Result<f64> {
    let mut fastest = f64::MAX;
    for _ in 0..RUNS {
        let start = Instant::now();
        (0..PAIRS).try_for_each(|_| pair())?;
        fastest = fastest.min(start.elapsed().as_secs_f64() * 1e9 / PAIRS as f64);
        settle()?;
    }
    Ok(fastest)
}

pub fn report(gpu: &DeviceHeap, is_stand_in: bool) -> Result<()> {
    let stream = gpu.new_stream()?;
    let cuda = stream.cuda().context("a real device has streams")?;
    cuda.context().bind_to_thread()?;
    let pool = gpu.driver_pool();
    pool.iter().try_for_each(|pool| pool.set_release_threshold(u64::MAX))?;
    if is_stand_in {
        println!("\nThese times are the stand-in's. They say nothing about a GPU.");
    }
    println!(
        "\n| Bytes | millpond, ns | cuMemAlloc, ns | cuMemAllocAsync, ns |\n|--:|--:|--:|--:|"
    );
    for size in [512, 64 << 10, 2 << 20] {
        let (settle, raw) = (|| Ok(stream.synchronize()?), cuda.cu_stream());
        // SAFETY: no memory is read, and each is freed once, in the way that it was allocated.
        let (ours, plain, pooled) = unsafe {
            let in_order = || Ok(result::free_async(result::malloc_async(raw, size)?, raw)?);
            (
                time(|| Ok(stream.uninit::<u8>(size).map(drop)?), settle)?,
                time(|| Ok(result::free_sync(result::malloc_sync(size)?)?), settle)?,
                pool.map_or(Ok(f64::NAN), |_| time(in_order, settle))?,
            )
        };
        println!("| {size} | {ours:.0} | {plain:.0} | {pooled:.0} |");
    }
    Ok(())
}
