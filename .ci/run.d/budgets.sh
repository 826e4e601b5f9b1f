# Each of these examples asserts what it shows.
step cargo run --quiet --release --example group_by
step cargo run --quiet --release --features tower --example service
for feature in tower allocator-api2; do
  step cargo check --features "$feature"
done
