//! The device heap's own time for a warm allocate-and-drop, on the simulated device.

use std::hint::black_box;
use std::time::Instant;

use millpond::device::{DeviceError, SimulatedDevice};
use workloads::Rng;

const LIVE: usize = 10_000;
const PAIRS: usize = 100_000;
const RUNS: usize = 15;

fn main() -> Result<(), DeviceError> {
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
            ("six sizes in turn", &[256, 4 << 10, 300_000, 2 << 20, 5 << 20, 16 << 20]),
            ("2 to 5 MiB, new each time", &new_each_time),
        ];
        for (pattern, sizes) in patterns {
            let pairs = || {
                let mut sizes = sizes.iter().cycle().take(PAIRS);
                sizes.try_for_each(|&size| allocate(black_box(size)).map(drop))
            };
            pairs()?;
            let (calls, mut fastest) = (device.counts().driver_calls, f64::MAX);
            for _ in 0..RUNS {
                let start = Instant::now();
                pairs()?;
                fastest = fastest.min(start.elapsed().as_secs_f64() * 1e9 / PAIRS as f64);
            }
            let calls = (device.counts().driver_calls - calls) as f64 / (RUNS * PAIRS) as f64;
            println!("| {name} | {pattern} | {fastest:.0} | {calls} |");
        }
        drop(live);
    }
    Ok(())
}
