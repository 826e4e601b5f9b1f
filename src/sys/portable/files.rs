//! Files, stderr and the environment.

use core::ffi::CStr;
use std::io::{ErrorKind, Read};

/// A file that is open for reading.
pub(crate) struct File(std::fs::File);

impl File {
    /// Only cgroup files are ever read.
    pub(crate) fn open(path: &CStr) -> Result<Self, ErrorKind> {
        // std copies a shorter path to the stack, and a longer one to the heap.
        const LONGEST: usize = 380;
        let has_cgroups = cfg!(all(target_os = "linux", not(miri)));
        let path = path.to_str().ok().filter(|path| has_cgroups && path.len() <= LONGEST);
        std::fs::File::open(path.ok_or(ErrorKind::NotFound)?).map(Self).map_err(|it| it.kind())
    }

    /// The number of bytes read, zero at the end, or `None` on an error.
    pub(crate) fn read(&mut self, buffer: &mut [u8]) -> Option<usize> {
        self.0.read(buffer).ok()
    }
}

/// There is nowhere left to report a failure.
pub(crate) fn write_stderr(bytes: &[u8]) {
    // The lock of std's stderr allocates on some of these systems.
    #[cfg(unix)]
    // SAFETY: at most `bytes.len()` bytes are read.
    let _ = unsafe { libc::write(libc::STDERR_FILENO, bytes.as_ptr().cast(), bytes.len()) };
    #[cfg(not(unix))]
    let _ = std::io::Write::write_all(&mut std::io::stderr(), bytes);
}

/// Calls `visit` with the name and the value of each `known` variable. Each name ends in a NUL.
#[cfg(any(unix, windows, target_os = "wasi"))]
pub(crate) fn for_each_env(known: &[&str], mut visit: impl FnMut(&[u8], &[u8])) {
    for name in known.iter().filter_map(|name| CStr::from_bytes_with_nul(name.as_bytes()).ok()) {
        // SAFETY: the result is null or a C string. Whoever changes the environment must rule out
        // concurrent readers, as `std::env::set_var` requires.
        unsafe {
            let value = libc::getenv(name.as_ptr());
            if !value.is_null() {
                visit(name.to_bytes(), CStr::from_ptr(value).to_bytes());
            }
        }
    }
}

#[cfg(not(any(unix, windows, target_os = "wasi")))]
pub(crate) fn for_each_env(_known: &[&str], _visit: impl FnMut(&[u8], &[u8])) {}
