# The examples that need nothing but the crate.
for example in quickstart overload custom_backend; do
  step cargo run --quiet --release --example "$example"
done
step cargo run --quiet --all-features --example gpu -- --simulated
