//! Threads, streams and captures at once, under a limit.

use super::*;
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use std::sync::Mutex;
use std::thread;

const THREADS: u64 = 4;
const STEPS: usize = 600;
const LIMIT: usize = 64 * MIB;

pub fn cases() -> Vec<Case> {
    vec![
        case(data_stays_right),
        case(data_stays_right).env("MILLPOND_DEVICE_MAPPING", "off"),
        case(data_stays_right).env("MILLPOND_DEVICE_BYPASS", "on"),
    ]
}

fn begin(stream: &Stream) {
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
}

/// Slices whose contents are complete, with their value.
type Exchange = Mutex<Vec<(Slice, u8)>>;

fn work(gpu: &DeviceHeap, context: &Arc<CudaContext>, exchange: &Exchange, seed: u64) {
    let (mut random, mut copies) = (fastrand::Rng::with_seed(seed), Vec::new());
    let new_stream = || context.new_stream().unwrap();
    let mut stream =
        if seed.is_multiple_of(2) { context.per_thread_stream() } else { new_stream() };
    for _ in 0..STEPS {
        let (value, len) = (random.u8(..), 512 << random.u32(..4));
        match random.u32(..20) {
            0..6 => {
                let slice = stream.clone_htod(&vec![value; len]).unwrap();
                stream.synchronize().unwrap();
                exchange.lock().unwrap().push((slice, value));
            }
            6..14 => {
                let Some((slice, value)) = exchange.lock().unwrap().pop() else { continue };
                copies.push((moved_to(&stream, slice).clone(), value));
            }
            14..16 => memory::raw_pair(&stream, random.usize(1..3 * MIB)),
            16 => _ = gpu.trim(),
            17 if !seed.is_multiple_of(2) => {
                let (source, mut copy) = (filled(&stream, value), filled(&stream, !value));
                begin(&stream);
                stream.memcpy_dtod(&{ source }, &mut copy).unwrap();
                let graph = stream.end_capture(CUgraphInstantiate_flags(0)).unwrap().unwrap();
                drop(filled(&stream, !value));
                graph.launch().unwrap();
                assert_holds(&stream, &copy, value);
            }
            18 if !seed.is_multiple_of(2) => stream = new_stream(),
            _ => {
                copies.drain(..).for_each(|(copy, value)| assert_holds(copy.stream(), &copy, value))
            }
        }
    }
    copies.drain(..).for_each(|(copy, value)| assert_holds(copy.stream(), &copy, value));
}

fn data_stays_right() {
    let (gpu, context) = start(0);
    gpu.set_limit(Some(LIMIT));
    gpu.set_retry(Duration::from_secs(60));
    let exchange = Exchange::default();
    thread::scope(|scope| {
        let (context, exchange) = (&context, &exchange);
        (0..THREADS).for_each(|seed| _ = scope.spawn(move || work(gpu, context, exchange, seed)));
    });
    drop(exchange);
    assert!(gpu.stats().num_allocs > STEPS as u64 && gpu.stats().max_bytes_held <= LIMIT);
    assert_all_returns(gpu, &context);
}
