//! The kernel's count of this process's resident memory.

use std::fs::File;
use std::io::Read;

pub fn now_mib() -> f64 {
    status_mib("VmRSS:")
}

/// Unlike `ru_maxrss`, this does not start from the size of the parent process.
pub fn peak_mib() -> f64 {
    status_mib("VmHWM:")
}

/// Does not allocate: a call would give an idle allocator the chance to tidy up.
fn status_mib(key: &str) -> f64 {
    let mut buffer = [0; 8192];
    let len = File::open("/proc/self/status").and_then(|mut file| file.read(&mut buffer));
    let text = str::from_utf8(&buffer[..len.expect("the benchmarks need Linux's /proc")]).unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix(key)).expect(key);
    line.trim_end_matches("kB").trim().parse::<f64>().expect(key) / 1024.0
}
