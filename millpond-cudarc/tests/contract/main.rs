//! Plain cudarc on the stand-in driver, with the hook between them.
//!
//! The hook is global, so each case runs in a fresh process. `cargo test` covers `dynamic-loading`,
//! and `tests/linked` runs the same cases under `dynamic-linking`.

#[cfg(hooked)]
mod cases;

#[global_allocator]
static HEAP: millpond::HostHeap = millpond::HostHeap;

#[cfg(hooked)]
fn main() -> std::process::ExitCode {
    cases::run()
}

#[cfg(not(hooked))]
fn main() {
    assert_eq!(millpond_cudarc::install(), Err(millpond_cudarc::InstallError::UnsupportedSystem));
    assert_eq!(millpond_cudarc::with_holder("weights", || 7), 7);
}
