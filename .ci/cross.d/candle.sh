# shellcheck shell=bash
# The candle example, which needs the CUDA toolkit but no GPU. Sourced by .ci/cross.

check_candle() {
  local toolkit=$CROSS_CACHE/cuda example=$PWD/millpond-cudarc/candle symbols
  local libraries=$toolkit/targets/x86_64-linux/lib
  need_packages g++ binutils
  need_conda "$toolkit" cuda-version=13.0 cuda-nvcc-impl cuda-cudart-dev cuda-driver-dev \
    cuda-nvrtc-dev libcublas-dev libcurand-dev
  export PATH=$toolkit/bin:$PATH CUDA_HOME=$toolkit CUDA_COMPUTE_CAP=90 NVCC=$example/quick-nvcc
  export CARGO_TARGET_DIR=$CROSS_CACHE/build/candle CARGO_INCREMENTAL=0 CARGO_PROFILE_DEV_DEBUG=0
  cargo build --locked --manifest-path "$example/Cargo.toml"
  # The program has to define the function, and not import it from the driver.
  symbols=$(nm "$CARGO_TARGET_DIR/debug/candle-example")
  grep -E ' [Tt] cuMemAllocAsync$' <<<"$symbols"
  # The toolkit's stub stands in for the driver. The model's test needs none, and `install` has to
  # see that it is no driver.
  mkdir -p "$CARGO_TARGET_DIR/stub"
  ln -sf "$libraries/stubs/libcuda.so" "$CARGO_TARGET_DIR/stub/libcuda.so.1"
  cargo test --locked --manifest-path "$example/Cargo.toml" \
    --config "target.'cfg(unix)'.runner = 'env LD_LIBRARY_PATH=$libraries:$CARGO_TARGET_DIR/stub'"
  expect_report 'stub library' env LD_LIBRARY_PATH="$libraries:$CARGO_TARGET_DIR/stub" \
    "$CARGO_TARGET_DIR/debug/candle-example" millpond
}
