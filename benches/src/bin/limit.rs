//! Life at a 256 MiB limit: how soon a waiter is served, and how much is resident.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use millpond::Pressure;
use workloads::{Chain, peak_mib};

#[global_allocator]
static HEAP: millpond::HostHeap = millpond::HostHeap;

const MIB: usize = 1 << 20;
const RUNS: usize = 10;

/// Runs `work` on a thread that then sleeps for good.
fn then_sleep(work: impl FnOnce() + Send + 'static) {
    let run = || {
        work();
        loop {
            thread::park();
        }
    };
    thread::Builder::new().stack_size(128 << 10).spawn(run).expect("a thread starts");
}

/// From the end of another thread's frees until the request that needed them is served.
fn wake_up(size: usize) -> Duration {
    let ((made, has_made), (freed, has_freed)) = (mpsc::sync_channel(1), mpsc::sync_channel(1));
    then_sleep(move || made.send(Chain::of(16 * MIB, || size)).expect("the receiver waits"));
    let blocks = has_made.recv().expect("the sender sends");
    then_sleep(move || {
        while HEAP.pressure() != Pressure::Critical {
            thread::sleep(Duration::from_millis(1));
        }
        drop(blocks);
        freed.send(Instant::now()).expect("the receiver waits");
    });
    // The request leaves a margin for records, and needs most of the frees.
    HEAP.trim();
    let mut filler = Chain::default();
    filler.push(256 * MIB - HEAP.stats().bytes_held - MIB);
    let request = std::hint::black_box(Vec::<u8>::with_capacity(15 * MIB));
    let served = Instant::now();
    drop((request, filler));
    served.saturating_duration_since(has_freed.recv().expect("the sender sends"))
}

fn main() {
    HEAP.set_limit(Some(256 * MIB));
    HEAP.set_retry(Duration::from_secs(10));
    println!("| Freed in blocks of | Slowest of {RUNS} waiters, ms |\n|--:|--:|");
    for size in [32, 1024, 16 << 10, 64 << 10, 4 * MIB] {
        let slowest = (0..RUNS).map(|_| wake_up(size)).max().unwrap_or_default();
        println!("| {size} | {:.1} |", slowest.as_secs_f64() * 1e3);
    }
    println!("\nPeak resident: {:.1} MiB", peak_mib());
}
