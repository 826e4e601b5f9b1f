//! Writing the files that the settings ask for.

use crate::settings::OutputPath;
use crate::sys;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{fs, io};

pub(super) fn path_from(setting: &OutputPath) -> PathBuf {
    #[cfg(unix)]
    return <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(setting.as_bytes())
        .into();
    #[cfg(not(unix))]
    String::from_utf8_lossy(setting.as_bytes()).into_owned().into()
}

/// From `heap.html`, `heap.123.html`. A pipe or a device keeps its name, as nothing overwrites it.
pub(super) fn with_process_id(path: PathBuf, id: u32) -> PathBuf {
    if fs::metadata(&path).is_ok_and(|found| !found.is_file()) {
        return path;
    }
    let mut ending = OsString::from(id.to_string());
    ending.extend(path.extension().into_iter().flat_map(|extension| [".".as_ref(), extension]));
    path.with_extension(ending)
}

/// Writes a file so that a kill half-way leaves the earlier one whole.
pub(super) fn replace_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    // A rename would replace a link, a pipe or a device rather than write to it.
    if fs::symlink_metadata(path).is_ok_and(|found| !found.is_file()) {
        return fs::write(path, bytes);
    }
    let mut partial = path.as_os_str().to_owned();
    partial.push(format!(".{}.partial", sys::process_id()));
    let result = fs::write(&partial, bytes).and_then(|()| fs::rename(&partial, path));
    result.inspect_err(|_| _ = fs::remove_file(&partial))
}
