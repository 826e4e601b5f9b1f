//! The heap's buffers in cudarc's own calls.

use super::{MIB, Outcome::Passed, Outcome::Skipped, Result, context, cuda};
use anyhow::Context;
use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use cudarc::driver::{LaunchConfig, PushKernelArg, sys};
use cudarc::nvrtc::Ptx;
use millpond::DeviceHeap;
use millpond::device::DeviceError;
use std::sync::Arc;
use std::thread;

pub fn a_kernel_runs_across_streams(gpu: &'static DeviceHeap) -> Result {
    const COUNT: u32 = 1 << 20;
    let module = context(gpu).load_module(Ptx::from_src(include_str!("axpy.ptx")))?;
    let (axpy, streams) = (module.load_function("axpy")?, [gpu.new_stream()?, gpu.new_stream()?]);
    let mut sum = streams[0].zeros::<f32>(COUNT as usize)?;
    for step in 1..=6 {
        // Each term is made on one stream, read on the other, and dropped with the kernel queued.
        let (maker, launcher) = (&streams[step % 2], &streams[1 - step % 2]);
        let term = maker.upload(&vec![step as f32; COUNT as usize])?;
        let (x, y) = (launcher.reads(&term)?, launcher.writes(&mut sum)?);
        let mut launch = cuda(launcher).launch_builder(&axpy);
        launch.arg(&2.0_f32).arg(&x).arg(&y).arg(&COUNT);
        // SAFETY: the arguments are the kernel's, and both buffers have `COUNT` elements.
        unsafe { launch.launch(LaunchConfig::for_num_elems(COUNT)) }?;
    }
    assert!(streams[0].download(&sum)?.iter().all(|&value| value == 42.0));
    Ok(Passed)
}

pub fn cudarc_copies_take_the_buffers(gpu: &'static DeviceHeap) -> Result {
    let (home, unknown_to_the_heap) = (gpu.new_stream()?, context(gpu).new_stream()?);
    let (mut first, mut second) = (home.zeros::<i32>(4)?, home.zeros::<i32>(4)?);
    cuda(&home).memcpy_htod(&[1, 2, 3, 4], &mut first)?;
    unknown_to_the_heap.memcpy_dtod(&first.slice(2..)?, &mut second.slice_mut(..2)?)?;
    drop(first);
    let _overwrites = home.zeros::<i32>(4)?;
    let mut pinned = gpu.pinned_zeros(4)?;
    cuda(&home).memcpy_dtoh(&second, &mut pinned)?;
    assert_eq!(pinned.as_slice()?, [3, 4, 0, 0]);
    Ok(Passed)
}

pub fn cublas_takes_the_buffers(gpu: &'static DeviceHeap) -> Result {
    // SAFETY: loading cuBLAS asks nothing of the process.
    let is_there = |name: &&str| unsafe { libloading::Library::new(*name) }.is_ok();
    if !["libcublas.so", "libcublas.so.13", "libcublas.so.12", "libcublas.so.11"]
        .iter()
        .any(is_there)
    {
        return Ok(Skipped("cuBLAS is not installed"));
    }
    let (home, worker) = (gpu.new_stream()?, gpu.new_stream()?);
    let (a, b) = (home.upload(&[1.0_f32, 2.0, 3.0, 4.0])?, home.upload(&[5.0, 6.0, 7.0, 8.0])?);
    let mut product = home.zeros(4)?;
    let (transa, transb, [m, n, k, lda, ldb, ldc]) = (CUBLAS_OP_N, CUBLAS_OP_N, [2; 6]);
    let config = GemmConfig { transa, transb, m, n, k, alpha: 1.0, lda, ldb, beta: 0.0, ldc };
    let blas = CudaBlas::new(Arc::clone(cuda(&worker)))?;
    // SAFETY: each matrix is two by two, as the configuration says.
    unsafe { blas.gemm(config, &a, &b, &mut product) }?;
    assert_eq!(home.download(&product)?, [23.0, 34.0, 31.0, 46.0]);
    Ok(Passed)
}

pub fn each_threads_default_stream_is_its_own(gpu: &'static DeviceHeap) -> Result {
    let stream = gpu.stream(&context(gpu).per_thread_stream())?;
    let on_other_thread = stream.clone();
    let queue_a_copy = move || {
        let (source, mut copy) =
            (on_other_thread.upload(&[6_u8; 999])?, on_other_thread.zeros(999)?);
        on_other_thread.copy(&source, &mut copy).map(|()| copy)
    };
    let copy = thread::spawn(queue_a_copy).join().ok().context("the thread panicked")??;
    let _overwrites = stream.zeros::<u8>(999)?;
    assert_eq!(stream.download(&copy)?, [6; 999]);
    Ok(Passed)
}

pub fn a_foreign_capture_is_refused_and_survives(gpu: &'static DeviceHeap) -> Result {
    let (stream, other) = (gpu.new_stream()?, gpu.new_stream()?);
    drop(stream.zeros::<u8>(100)?);
    cuda(&stream).begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    let refusal = stream.zeros::<u8>(100).map(drop);
    let elsewhere = other.zeros::<u8>(30 * MIB).map(drop);
    gpu.trim();
    let mut graph = std::ptr::null_mut();
    // SAFETY: the stream is valid, and the graph is destroyed only if there is one.
    unsafe {
        sys::cuStreamEndCapture(cuda(&stream).cu_stream(), &mut graph).result()?;
        sys::cuGraphDestroy(graph).result()?;
    }
    assert_eq!((refusal, elsewhere), (Err(DeviceError::Capturing), Ok(())));
    Ok(Passed)
}

pub fn the_drivers_pool_is_measured_and_trimmed(gpu: &'static DeviceHeap) -> Result {
    let Some(pool) = gpu.driver_pool() else { return Ok(Skipped("the card has no pools")) };
    let stream = context(gpu).default_stream();
    pool.set_release_threshold(u64::MAX)?;
    let tensor = stream.alloc_zeros::<u8>(64 * MIB)?;
    assert!(pool.stats()?.bytes_in_use >= 64 * MIB as u64);
    drop(tensor);
    stream.synchronize()?;
    assert_eq!((pool.stats()?.bytes_in_use, pool.stats()?.release_threshold), (0, u64::MAX));
    assert!(pool.trim()? >= 64 * MIB as u64 && pool.stats()?.bytes_held == 0);
    Ok(Passed)
}
