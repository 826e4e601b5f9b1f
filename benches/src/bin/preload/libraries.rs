//! The allocators, as shared libraries.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

pub const PEERS: [&str; 2] = ["mimalloc", "jemalloc"];
const BENCHES: &str = env!("CARGO_MANIFEST_DIR");

/// Builds it into `folder` if need be.
pub fn peer(name: &str, folder: &Path) -> Result<PathBuf> {
    match name {
        "mimalloc" => mimalloc(folder),
        "jemalloc" => installed("libjemalloc.so.2").context("install Debian's libjemalloc2"),
        _ => bail!("there is no peer `{name}`; choose from {}, or none", PEERS.join(", ")),
    }
}

/// Built as its guide says to.
pub fn millpond() -> Result<PathBuf> {
    let root = Path::new(BENCHES).join("..").canonicalize()?;
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--quiet", "--release", "-p", "millpond-malloc", "--target-dir=target"]);
    output_of(cargo.current_dir(&root))?;
    Ok(root.join("target/release/libmillpond_malloc.so"))
}

/// The version that `compare` links, with the options of its own shared build.
fn mimalloc(folder: &Path) -> Result<PathBuf> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["metadata", "--format-version=1", "--features=mimalloc"]).current_dir(BENCHES);
    let metadata: serde_json::Value = serde_json::from_str(&output_of(&mut cargo)?)?;
    let mut packages = metadata["packages"].as_array().into_iter().flatten();
    let package = packages.find(|it| it["name"] == "libmimalloc-sys").context("no mimalloc")?;
    let field = |name: &str| package[name].as_str().with_context(|| format!("no {name}"));
    let library = folder.join(format!("libmimalloc-{}.so", field("version")?));
    if !library.exists() {
        let mut cc = Command::new("cc");
        cc.current_dir(Path::new(field("manifest_path")?).with_file_name("mimalloc"));
        cc.args(["-O3", "-DNDEBUG", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden"]);
        cc.args(["-DMI_MALLOC_OVERRIDE", "-DMI_SHARED_LIB", "-DMI_SHARED_LIB_EXPORT"]);
        cc.args(["-ftls-model=initial-exec", "-fno-builtin-malloc", "-Iinclude", "src/static.c"]);
        output_of(cc.arg("-o").arg(&library))?;
    }
    Ok(library)
}

fn installed(file: &str) -> Result<PathBuf> {
    let found = output_of(Command::new("cc").arg(format!("-print-file-name={file}")))?;
    Path::new(found.trim()).canonicalize().with_context(|| format!("cannot find {file}"))
}

fn output_of(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot start {command:?}"))?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed:\n{errors}");
    Ok(String::from_utf8(output.stdout)?)
}
