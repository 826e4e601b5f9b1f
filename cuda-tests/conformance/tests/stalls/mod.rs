//! What the heap waits for, and what its calls would cost on a card. Devices 40 to 59.

use super::{MIB, STAND_IN, fail, open};
use millpond::device::{Backing, DeviceBuffer, DeviceError, Stream};
use std::time::Duration;

const FAILED_ALLOCATE_MICROSECONDS: u64 = 121_000;
const HANDLE_MICROSECONDS: u64 = 85;

/// With a little work queued on it.
fn touched(stream: &Stream, size: usize) -> Result<DeviceBuffer<u8>, DeviceError> {
    // SAFETY: the buffer is never read.
    let mut buffer = unsafe { stream.uninit::<u8>(size) }?;
    stream.cuda().unwrap().memset_zeros(&mut buffer.slice_mut(..1)?).unwrap();
    Ok(buffer)
}

#[test]
fn growth_waits_for_no_stream() {
    for (device, backing) in (40..).zip([Backing::Segments, Backing::Mapped, Backing::PassThrough])
    {
        let gpu = open(device, backing);
        let (stream, busy) = (gpu.new_stream().unwrap(), gpu.new_stream().unwrap());
        let _work = touched(&busy, 100).unwrap();
        for size in [100, 3 * MIB, 30 * MIB, 40 * MIB, 50 * MIB, 100 * MIB] {
            drop(touched(&stream, size).unwrap());
            drop(touched(&gpu.new_stream().unwrap(), size).unwrap());
            drop(gpu.pinned_zeros::<u8>(size / 16).unwrap());
        }
        assert_eq!((STAND_IN.waits)(device), 0, "{backing:?}");
        gpu.trim();
        assert!((STAND_IN.waits)(device) != 0 && (STAND_IN.violations)(device) == 0);
    }
}

#[test]
fn growth_does_not_wait_for_a_stream_that_the_heap_cannot_see() {
    for (device, backing) in (43..).zip([Backing::Segments, Backing::Mapped]) {
        let gpu = open(device, backing);
        let (stream, unknown) = (gpu.new_stream().unwrap(), gpu.context().unwrap().new_stream());
        drop(touched(&stream, 30 * MIB).unwrap());
        stream.synchronize().unwrap();
        let (_work, before) = (unknown.unwrap().alloc_zeros::<u8>(8), (STAND_IN.waits)(device));
        drop(touched(&stream, 60 * MIB).unwrap());
        assert_eq!((STAND_IN.waits)(device), before, "{backing:?}");
    }
}

#[test]
fn a_wait_does_not_repeat_an_allocation_that_failed() {
    let gpu = open(45, Backing::Segments);
    gpu.set_retry(Duration::from_millis(100));
    let _makes_it_wait = gpu.on_pressure(|_| ());
    let (stream, _live) = (gpu.default_stream(), touched(&gpu.default_stream(), 600 * MIB));
    let failures_of = |size| {
        let before = (STAND_IN.microseconds)(45);
        assert!(matches!(touched(&stream, size), Err(DeviceError::OutOfMemory(_))));
        ((STAND_IN.microseconds)(45) - before) / FAILED_ALLOCATE_MICROSECONDS
    };
    assert_eq!(failures_of(500 * MIB), 0, "the card says that it has no room");
    (STAND_IN.strand)(45, 300 * MIB);
    assert_eq!(failures_of(200 * MIB), 1, "the card seems to have room");
}

#[test]
fn trim_does_not_wait_for_a_stream_that_has_nothing_to_give() {
    let gpu = open(46, Backing::Mapped);
    let (busy, idle) = (gpu.new_stream().unwrap(), gpu.new_stream().unwrap());
    drop(touched(&idle, 30 * MIB).unwrap());
    idle.synchronize().unwrap();
    let (_work, before) = (touched(&busy, 3 * MIB).unwrap(), (STAND_IN.waits)(46));
    assert_eq!((gpu.trim(), (STAND_IN.waits)(46)), (30 * MIB, before));
}

#[test]
fn trim_returns_an_idle_streams_memory_before_it_waits() {
    let gpu = open(47, Backing::Mapped);
    let (busy, idle) = (gpu.new_stream().unwrap(), gpu.new_stream().unwrap());
    drop(touched(&idle, 30 * MIB).unwrap());
    idle.synchronize().unwrap();
    drop(touched(&busy, 8 * MIB).unwrap());
    // The first wait ends the trim, so what is gone by then needed none.
    fail(c"cuEventSynchronize", 0, 700);
    assert_eq!((gpu.trim(), (STAND_IN.disarm)()), (30 * MIB, true));
}

#[test]
fn a_lack_of_addresses_is_named() {
    let stream = open(50, Backing::Mapped).default_stream();
    stream.synchronize().unwrap();
    let mut size = 1 << 40;
    while size >= 2 * MIB {
        stream.cuda().unwrap().context().bind_to_thread().unwrap();
        // SAFETY: the driver writes one address to a local.
        let result = unsafe { cudarc::driver::sys::cuMemAddressReserve(&mut 0, size, 0, 0, 0) };
        size /= if result.result().is_ok() { 1 } else { 2 };
    }
    let error = stream.zeros::<u8>(100).unwrap_err();
    assert!(error.to_string().contains("no address space"), "{error}");
}

#[test]
fn the_drivers_idle_pool_is_taken_with_no_wait() {
    let gpu = open(48, Backing::Segments);
    let (stream, cuda) = (gpu.new_stream().unwrap(), gpu.context().unwrap().default_stream());
    gpu.driver_pool().unwrap().set_release_threshold(u64::MAX).unwrap();
    // SAFETY: no memory is read.
    drop(unsafe { cuda.alloc::<u8>(900 * MIB) }.unwrap());
    cuda.synchronize().unwrap();
    let before = (STAND_IN.waits)(48);
    [30 * MIB, 500 * MIB].into_iter().for_each(|size| drop(touched(&stream, size).unwrap()));
    assert_eq!((STAND_IN.waits)(48), before);
}

/// PyTorch's expandable segments have a handle for each 20 MiB.
#[test]
fn even_a_small_card_is_mapped_with_at_most_twice_the_handles_of_expandable_segments() {
    touched(&open(49, Backing::Mapped).default_stream(), 500 * MIB).unwrap();
    let handles = (STAND_IN.microseconds)(49) / HANDLE_MICROSECONDS;
    assert!((1..=50).contains(&handles), "{handles}");
}

#[test]
fn buffers_of_six_mebibytes_fill_the_card() {
    let gpu = open(51, Backing::Segments);
    let stream = gpu.default_stream();
    let all: Vec<_> = std::iter::from_fn(|| touched(&stream, 6 * MIB).ok()).collect();
    assert!(all.len() * 6 * MIB >= gpu.capacity() / 100 * 97, "{}", all.len());
}
