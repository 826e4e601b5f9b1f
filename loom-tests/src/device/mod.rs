//! The device heap's engine, and the simulated card under it.

mount! {
    "../../../src/device/engine/mod.rs" as pub(crate) mod engine;
    "../../../src/device/sim/mod.rs" as pub(crate) mod sim;
}
