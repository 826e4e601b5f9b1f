//! What the process holds, beside what the program has live.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use crate::chain::Chain;
use crate::{Rng, Workload, on_threads, report, resident};

pub const WORKLOADS: &[Workload] =
    &[("spike", spike), ("parked", parked), ("survivors", survivors)];

const MIB: usize = 1 << 20;

fn report_after_idling() {
    thread::sleep(Duration::from_secs(3));
    report("resident MiB after 3 idle seconds", resident::now_mib());
}

/// Four threads hold 1 GiB of small objects between them, free it, and stay alive but idle.
fn spike() -> u64 {
    let step = Barrier::new(4);
    on_threads(4, |index| {
        let mut rng = Rng::new(index as u64);
        let objects = Chain::of(256 * MIB, || 16 + rng.below(497));
        let bytes = objects.bytes();
        step.wait();
        drop(objects);
        if step.wait().is_leader() {
            report_after_idling();
        }
        step.wait();
        bytes as u64
    })
}

/// 1,000 threads, ten at a time, allocate and free 1 MiB in blocks of up to 64 KiB, then park.
fn parked() -> u64 {
    let (send, receive) = std::sync::mpsc::sync_channel(10);
    let mut bytes = 0;
    for batch in 0..100 {
        for index in 0..10 {
            let (send, mut rng) = (send.clone(), Rng::new(batch * 10 + index));
            let work = move || {
                let bytes = Chain::of(MIB, || rng.size(4, 16)).bytes();
                send.send(bytes as u64).unwrap();
                loop {
                    thread::park();
                }
            };
            thread::Builder::new().stack_size(128 << 10).spawn(work).unwrap();
        }
        bytes += receive.iter().take(10).sum::<u64>();
    }
    report_after_idling();
    bytes
}

/// Phases of 256 MiB, with sizes that double from 32 B to 4 KiB. One object in 1,000 stays.
fn survivors() -> u64 {
    let mut rng = Rng::new(7);
    let (mut lasting, mut peak_live) = (Chain::default(), 0);
    for size in (5..=12).map(|power| 1 << power) {
        let mut passing = Chain::default();
        for _ in 0..256 * MIB / size {
            if rng.below(1000) == 0 { &mut lasting } else { &mut passing }.push(size);
        }
        peak_live = peak_live.max(lasting.bytes() + passing.bytes());
    }
    report("peak resident over peak live", resident::peak_mib() * MIB as f64 / peak_live as f64);
    peak_live as u64
}
