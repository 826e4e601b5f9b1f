# C's malloc with its fast path open, which `--all-features` closes, and called by the C library.
step cargo test -p millpond-malloc --features profile
step millpond-malloc/tests/c/run "${CARGO_TARGET_DIR:-target}/debug/deps/libmillpond_malloc.so" \
  MILLPOND_PROFILE=heap
step cargo clippy -p millpond-malloc --all-targets -- -D warnings
RUSTDOCFLAGS='-D warnings' step cargo doc --no-deps -p millpond-malloc
