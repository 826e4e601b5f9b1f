step millpond-cudarc/tests/linked
RUSTDOCFLAGS='-D warnings' step cargo doc --no-deps -p millpond-cudarc
