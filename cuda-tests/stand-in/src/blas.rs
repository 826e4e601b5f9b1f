//! Enough of cuBLAS for one plain `gemm`, when the library is also linked as `libcublas.so`.

use crate::work::Work;
use crate::*;
use std::ffi::c_int;

/// The stream that the handle is set to.
type Handle = Box<Cell<usize>>;

export! {
    fn cublasCreate_v2(out: Out<Handle>) {
        current_card().map(drop)?;
        out.set(Handle::default())
    }

    fn cublasDestroy_v2(handle: Handle) {
        drop(handle);
        Ok(())
    }

    fn cublasSetStream_v2(handle: &Cell<usize>, stream: usize) {
        handle.set(stream);
        Ok(())
    }

    fn cublasSgemm_v2(
        handle: &Cell<usize>,
        transpose_a: u32,
        transpose_b: u32,
        m: c_int,
        n: c_int,
        k: c_int,
        alpha: &f32,
        a: usize,
        stride_a: c_int,
        b: usize,
        stride_b: c_int,
        beta: &f32,
        c: usize,
        stride_c: c_int,
    ) {
        let packed = (stride_a, stride_b, stride_c) == (m, k, m);
        if !packed || (transpose_a, transpose_b, *alpha, *beta) != (0, 0, 1.0, 0.0) {
            return Err(BLAS_NOT_SUPPORTED);
        }
        let [m, n, k] = [m, n, k].map(|length| length.max(0) as usize);
        current_card()?.submit(handle.get(), Work::Gemm { a, b, c, m, n, k })
    }
}

const BLAS_NOT_SUPPORTED: Code = 15;
