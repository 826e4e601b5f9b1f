fn main() {
    // Once the library is loaded by its path, a later `dlopen("libcuda.so")` finds it by this name.
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so");
    }
}
