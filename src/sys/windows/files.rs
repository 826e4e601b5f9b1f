//! Stderr and the environment.

use super::{api, keeping_error};
use core::ffi::CStr;
use core::{ptr, slice};
use std::io::ErrorKind;

/// Only cgroup files are ever read, and Windows has none.
pub(crate) enum File {}

impl File {
    pub(crate) fn open(_path: &CStr) -> Result<Self, ErrorKind> {
        Err(ErrorKind::NotFound)
    }

    pub(crate) fn read(&mut self, _buffer: &mut [u8]) -> Option<usize> {
        match *self {}
    }
}

pub(crate) fn write_stderr(bytes: &[u8]) {
    const STDERR: u32 = -12_i32 as u32;
    keeping_error(|| {
        let (file, len) = (api::GetStdHandle(STDERR), bytes.len() as u32);
        // SAFETY: at most `len` bytes are read, and a handle that is not open only fails the call.
        unsafe { api::WriteFile(file, bytes.as_ptr(), len, &mut 0, ptr::null_mut()) };
    });
}

/// Calls `visit` with the name and the value of each environment variable, in UTF-8. Names are in
/// upper case, since Windows ignores their case. An entry is cut where no setting is that long.
pub(crate) fn for_each_env(_known: &[&str], mut visit: impl FnMut(&[u8], &[u8])) {
    let block = keeping_error(|| api::GetEnvironmentStringsW());
    if block.is_null() {
        return;
    }
    let mut entry = block;
    // SAFETY: the block is our own copy: strings that each end in a zero, and then an empty one.
    unsafe {
        while *entry != 0 {
            let len = (0..).take_while(|&index| *entry.add(index) != 0).count();
            let mut buffer = [0; 2048];
            let text = to_utf8(slice::from_raw_parts(entry, len), &mut buffer);
            if let Some(at) = text.iter().position(|&byte| byte == b'=') {
                text[..at].make_ascii_uppercase();
                visit(&text[..at], &text[at + 1..]);
            }
            entry = entry.add(len + 1);
        }
        keeping_error(|| api::FreeEnvironmentStringsW(block));
    }
}

fn to_utf8<'a>(wide: &[u16], buffer: &'a mut [u8]) -> &'a mut [u8] {
    let mut len = 0;
    for letter in char::decode_utf16(wide.iter().copied()) {
        let letter = letter.unwrap_or(char::REPLACEMENT_CHARACTER);
        let Some(room) = buffer.get_mut(len..len + letter.len_utf8()) else { break };
        len += letter.encode_utf8(room).len();
    }
    &mut buffer[..len]
}
