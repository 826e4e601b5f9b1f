//! Sets `hooked` where the hook can be put in place: 64-bit Linux with glibc, as NVIDIA's driver needs.

fn main() {
    let target = |key: &str| std::env::var(format!("CARGO_CFG_TARGET_{key}")).unwrap_or_default();
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(hooked)");
    if ["OS", "ENV", "POINTER_WIDTH"].map(target) == ["linux", "gnu", "64"] {
        println!("cargo::rustc-cfg=hooked");
    }
}
