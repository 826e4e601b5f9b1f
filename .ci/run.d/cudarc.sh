step millpond-cudarc/tests/linked
step cargo fmt --check --manifest-path millpond-cudarc/candle/Cargo.toml
RUSTDOCFLAGS='-D warnings' step cargo doc --no-deps -p millpond-cudarc
