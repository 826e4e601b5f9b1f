//! C's `malloc` from millpond's host heap, so that C and C++ libraries come under the program's
//! limit, stats, profile and current budget.
//!
//! ```
//! use millpond_malloc as _;
//!
//! #[global_allocator]
//! static HEAP: millpond::HostHeap = millpond::HostHeap;
//! # fn main() {}
//! ```
//!
//! Name the crate in an executable. For a program that is already built, preload the shared library
//! that `cargo build --release -p millpond-malloc` makes:
//!
//! ```sh
//! LD_PRELOAD=$PWD/target/release/libmillpond_malloc.so MILLPOND_LIMIT=512MiB python3 job.py
//! ```
//!
//! It works on x86-64 and AArch64 Linux, with glibc or musl. Elsewhere it builds and does nothing.
//! `docs/malloc.md` in the `millpond` package is the guide.

#![deny(missing_docs)]

#[cfg(all(
    target_os = "linux",
    any(target_env = "gnu", target_env = "musl"),
    any(target_arch = "x86_64", target_arch = "aarch64"),
    target_pointer_width = "64",
    not(miri)
))]
mod linux;
