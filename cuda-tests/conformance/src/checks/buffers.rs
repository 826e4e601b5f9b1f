//! Buffers, copies, and the order of streams.

use super::{MIB, Outcome::Passed, Outcome::Skipped, Result};
use millpond::DeviceHeap;
use millpond::device::{Backing, DeviceError};

pub fn values_come_back(gpu: &'static DeviceHeap) -> Result {
    let stream = gpu.new_stream()?;
    for len in [3, 1000, 3 * MIB / 4 + 1] {
        let values: Vec<u32> = (0..len as u32).collect();
        let uploaded = stream.upload(&values)?;
        assert!(stream.download(&uploaded)? == values);
        drop(uploaded);
        let mut zeroed = stream.zeros::<u32>(len)?;
        stream.copy_in(&[7, 8], zeroed.slice_mut(1..3)?)?;
        let back = stream.download(&zeroed)?;
        assert!(back[..3] == [0, 7, 8] && back[3..].iter().all(|&value| value == 0));
        assert_eq!(stream.download(zeroed.slice(1..)?.slice(1..2)?)?, [8]);
    }
    Ok(Passed)
}

/// A texture object needs that.
pub fn addresses_are_multiples_of_512(gpu: &'static DeviceHeap) -> Result {
    let stream = gpu.new_stream()?;
    for buffer in [1, 256, 700, 1, MIB + 256, MIB + 1].map(|size| stream.zeros::<u8>(size)) {
        assert_eq!(buffer?.address() % 512, 0);
    }
    Ok(Passed)
}

pub fn bad_lengths_are_errors(gpu: &'static DeviceHeap) -> Result {
    let stream = gpu.default_stream();
    let empty = stream.zeros::<f32>(0)?;
    assert!(stream.download(&empty)?.is_empty() && gpu.stats().bytes_held == 0);
    let mut buffer = stream.zeros::<u8>(4)?;
    let is_mismatch = |result| matches!(result, Err(DeviceError::LengthMismatch { .. }));
    assert!(is_mismatch(stream.copy_out(&buffer, &mut [0; 516])));
    assert!(is_mismatch(stream.copy_in(&[0; 5], &mut buffer)));
    assert!(matches!(buffer.slice(2..5), Err(DeviceError::OutOfBounds { len: 4, .. })));
    assert!(matches!(stream.zeros::<u64>(usize::MAX / 4), Err(DeviceError::SizeOverflow { .. })));
    Ok(Passed)
}

pub fn a_stream_reuses_its_own_at_once(gpu: &'static DeviceHeap) -> Result {
    if gpu.backing() == Backing::PassThrough {
        return Ok(Skipped("nothing is pooled"));
    }
    let stream = gpu.new_stream()?;
    for size in [500, 5 * MIB] {
        let buffer = stream.zeros::<u8>(size)?;
        let address = buffer.address();
        std::thread::spawn(move || drop(buffer)).join().expect("a drop does not panic");
        assert_eq!(stream.zeros::<u8>(size)?.address(), address);
    }
    Ok(Passed)
}

pub fn reuse_waits_for_another_streams_read(gpu: &'static DeviceHeap) -> Result {
    let (home, other) = (gpu.new_stream()?, gpu.new_stream()?);
    for len in [100, 8 * MIB] {
        let (source, mut copy) = (home.upload(&vec![5_u8; len])?, other.zeros(len)?);
        other.copy(&source, &mut copy)?;
        drop(source);
        let _overwrites = home.zeros::<u8>(len)?;
        home.synchronize()?;
        gpu.trim();
        assert!(home.download(&copy)?.iter().all(|&value| value == 5));
    }
    Ok(Passed)
}

pub fn pinned_memory_outlives_its_copy(gpu: &'static DeviceHeap) -> Result {
    let stream = gpu.new_stream()?;
    let (mut buffer, staged) = (stream.zeros(MIB)?, gpu.pinned_from(&vec![9_u16; MIB])?);
    stream.copy_in_pinned(&staged, &mut buffer)?;
    drop(staged);
    let mut back = gpu.pinned_zeros(MIB)?;
    stream.copy_out_pinned(&buffer, &mut back)?;
    assert!(back.as_slice()?.iter().all(|&value| value == 9));
    Ok(Passed)
}

pub fn a_graph_keeps_its_memory(gpu: &'static DeviceHeap) -> Result {
    let stream = gpu.new_stream()?;
    let mut input = stream.zeros::<u32>(64)?;
    let (graph, output) = stream.capture(|| {
        let (mut temporary, mut output) = (stream.zeros(64)?, stream.zeros(64)?);
        stream.copy(&input, &mut temporary)?;
        stream.copy(&temporary, &mut output)?;
        Ok::<_, DeviceError>(output)
    })?;
    for value in [1, 2] {
        gpu.trim();
        let bystander = stream.upload(&[77_u32; 64])?;
        stream.copy_in(&[value; 64], &mut input)?;
        // SAFETY: the graph has only the heap's memory, and no other thread uses it.
        unsafe { graph.launch() }?;
        assert_eq!((stream.download(&output)?[63], stream.download(&bystander)?[0]), (value, 77));
    }
    Ok(Passed)
}
