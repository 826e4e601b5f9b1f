//! Messages to stderr that take no memory and no lock.

use super::os::files::write_stderr;
use core::fmt::{self, Write};

/// Prints `message` and a newline. A short message is one write, so threads do not mix lines.
pub(crate) fn print_error(message: fmt::Arguments<'_>) {
    let mut buffer = Buffer { bytes: [0; 1024], len: 0 };
    // Only a `Display` implementation can fail, and the text before it is still worth printing.
    let _ = writeln!(buffer, "{message}");
    buffer.flush();
}

/// Prints `message` and ends the process, since an allocator may not unwind.
#[cold]
pub(crate) fn abort_with(message: fmt::Arguments<'_>) -> ! {
    print_error(format_args!("millpond: {message}"));
    std::process::abort()
}

struct Buffer {
    bytes: [u8; 1024],
    len: usize,
}

impl Buffer {
    fn flush(&mut self) {
        write_stderr(&self.bytes[..self.len]);
        self.len = 0;
    }
}

impl Write for Buffer {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for &byte in text.as_bytes() {
            if self.len == self.bytes.len() {
                self.flush();
            }
            self.bytes[self.len] = byte;
            self.len += 1;
        }
        Ok(())
    }
}
