# shellcheck shell=bash
# Each function sets up cargo for one target. Sourced by .ci/cross.

# qemu forks without taking the lock of GLib's slice allocator, so a child of a threaded test can
# hang inside qemu. With this setting GLib uses malloc, which is safe across a fork.
export G_SLICE=always-malloc

# use_target NAME TRIPLE [LINKER [RUNNER]]. Each name has a build folder of its own, so that a
# standard library that is built from source is built once.
use_target() {
  need_rust
  local variable
  variable=CARGO_TARGET_$(tr a-z- A-Z_ <<<"$2")
  export CARGO_TARGET_DIR=$CROSS_CACHE/build/$1 CARGO_BUILD_TARGET=$2
  export CARGO_INCREMENTAL=0 CARGO_PROFILE_DEV_DEBUG=0
  [ -z "${3-}" ] || export "${variable}_LINKER=$3"
  [ -z "${4-}" ] || export "${variable}_RUNNER=$4"
}

build_std() {
  export RUSTC_BOOTSTRAP=1 CARGO_UNSTABLE_BUILD_STD=std
}

# Linked statically, since qemu 7.2 cannot load shared libraries with larger pages.
use_aarch64() {
  need_packages qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
  need_qemu_shim
  local runner="env LD_PRELOAD=$CROSS_CACHE/qemu-shim.so qemu-aarch64 -U LD_PRELOAD -p $1"
  use_target aarch64 aarch64-unknown-linux-gnu aarch64-linux-gnu-gcc "$runner"
  export RUSTFLAGS=-Ctarget-feature=+crt-static HOST_TEST_RUNNER=$runner
}

use_powerpc() {
  need_packages qemu-user gcc-powerpc-linux-gnu libc6-dev-powerpc-cross
  use_target powerpc powerpc-unknown-linux-gnu powerpc-linux-gnu-gcc \
    "qemu-ppc -L /usr/powerpc-linux-gnu"
  export HOST_TEST_RUNNER="qemu-ppc -L /usr/powerpc-linux-gnu"
  build_std
}

use_musl() {
  need_musl
  use_target musl x86_64-unknown-linux-musl musl-gcc
  build_std
  export RUSTFLAGS="-Clink-self-contained=no -Crelocation-model=static -L $CROSS_CACHE/musl"
}

use_windows() {
  need_wine
  use_target windows x86_64-pc-windows-gnu x86_64-w64-mingw32-gcc wine
  build_std
}

use_native() {
  use_target "$1" x86_64-unknown-linux-gnu
}

# Without an instrumented standard library, ThreadSanitizer reports races in correct code.
use_thread_sanitizer() {
  use_native tsan
  build_std
  export RUSTFLAGS=-Zsanitizer=thread
}
