//! Loads a model, runs batches that grow until the GPU is full, and shows who holds the memory.
//!
//! It runs on device 0, or with `--simulated` on a simulated 8 GiB card.

use millpond::DeviceHeap;
use millpond::device::{DeviceBuffer, DeviceError, SimulatedDevice, Stream};
use std::process::ExitCode;

const GIB: usize = 1 << 30;
const WIDTH: usize = 4096;

/// The memory traffic of a forward pass: each layer's output is kept, as training needs.
fn forward(stream: &Stream, rows: usize) -> Result<Vec<DeviceBuffer<f32>>, DeviceError> {
    let mut activations = vec![stream.zeros(rows * WIDTH)?.tagged("batch")];
    stream.copy_in(&[1.0, 2.0, 3.0], activations[0].slice_mut(..3)?)?;
    for layer in 0..8 {
        let mut output = stream.zeros(rows * WIDTH)?;
        stream.copy(&activations[layer], &mut output)?;
        activations.push(output);
    }
    Ok(activations)
}

fn run(gpu: &DeviceHeap) -> Result<(), DeviceError> {
    gpu.set_limit(Some(gpu.capacity().min(6 * GIB)));
    let stream = gpu.new_stream()?;
    let _weights = stream.zeros::<u8>(2 * GIB)?.tagged("weights");
    for rows in (10..).map(|doublings| 1 << doublings) {
        match forward(&stream, rows) {
            Ok(activations) => {
                let start = stream.download(activations[8].slice(..3)?)?;
                println!("a batch of {rows} rows fits, and gives {start:?}");
            }
            Err(DeviceError::OutOfMemory(error)) => {
                println!("a batch of {rows} rows does not:\n{error}\n");
                break;
            }
            Err(other) => return Err(other),
        }
    }
    println!("trim gave back {} MiB\n\n{}", gpu.trim() >> 20, gpu.report());
    Ok(())
}

fn main() -> ExitCode {
    let gpu = match std::env::args().any(|argument| argument == "--simulated") {
        true => Ok(SimulatedDevice::new(8 * GIB).heap()),
        false => DeviceHeap::get(),
    };
    gpu.and_then(run).map_or_else(
        |error| {
            eprintln!("{error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
