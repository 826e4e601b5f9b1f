//! What the heaps say about themselves: metrics, the picture, and output at exit.

mod metrics;
mod picture;
mod timeline;

pub use metrics::metrics;
pub use picture::{picture, write_picture};
#[cfg(feature = "cuda")]
pub(crate) use timeline::Points;
pub(crate) use timeline::Timeline;

use crate::settings::{self, OutputPath, Settings};
use crate::sys::sync::AtomicU32;
use crate::sys::sync::Ordering::Relaxed;
use crate::{HostHeap, sys};
use std::path::{Path, PathBuf};
use std::{fs, io};

/// Room for drawing the picture at exit, when the heap may be full.
const ROOM_AT_EXIT: usize = 32 << 20;

/// The process that read the settings, as opposed to its forked children.
// ORDERING: Relaxed throughout. It is written before the exit handler is registered.
static FIRST_PROCESS: AtomicU32 = AtomicU32::new(0);

/// Acts on the settings. It runs inside the first allocation, and so makes none.
pub(crate) fn start(settings: &Settings) {
    if settings.profile.is_some() {
        #[cfg(feature = "profile")]
        crate::profile::samples::start(crate::profile::DEFAULT_INTERVAL);
        #[cfg(not(feature = "profile"))]
        sys::print_error(format_args!(
            "millpond: ignoring MILLPOND_PROFILE: the program was built without the feature `profile`"
        ));
    }
    if settings.stats || settings.profile.is_some() || settings.picture.is_some() {
        FIRST_PROCESS.store(sys::process_id(), Relaxed);
        sys::at_exit(at_exit);
    }
}

extern "C" fn at_exit() {
    let (settings, report) = (settings::get(), HostHeap.report());
    let is_forked = FIRST_PROCESS.load(Relaxed) != sys::process_id();
    #[cfg(feature = "profile")]
    crate::profile::output::at_exit(is_forked);
    if is_forked {
        return;
    }
    if settings.stats {
        sys::print_error(format_args!("millpond: host heap\n{}", report.stats));
        #[cfg(feature = "cuda")]
        crate::DeviceHeap::for_each(|name, heap| {
            sys::print_error(format_args!("millpond: device {name}\n{}", heap.stats()));
        });
    }
    if let Some(path) = &settings.picture {
        let roomy = |limit: usize| limit.max(report.stats.bytes_held.saturating_add(ROOM_AT_EXIT));
        let page = picture::Page::with(report.clone());
        HostHeap.set_limit(report.stats.bytes_limit.map(roomy));
        let path = path_from(path);
        if let Err(error) = replace_file(&path, page.to_string().as_bytes()) {
            let path = path.display();
            sys::print_error(format_args!(
                "millpond: MILLPOND_PICTURE: cannot write {path}: {error}"
            ));
        }
    }
}

pub(crate) fn path_from(setting: &OutputPath) -> PathBuf {
    #[cfg(unix)]
    return <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(setting.as_bytes())
        .into();
    #[cfg(not(unix))]
    String::from_utf8_lossy(setting.as_bytes()).into_owned().into()
}

/// Writes a file so that a kill half-way leaves the earlier one whole.
pub(crate) fn replace_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    // A rename would replace a link, a pipe or a device rather than write to it.
    if fs::symlink_metadata(path).is_ok_and(|found| !found.is_file()) {
        return fs::write(path, bytes);
    }
    let mut partial = path.as_os_str().to_owned();
    partial.push(format!(".{}.partial", sys::process_id()));
    let result = fs::write(&partial, bytes).and_then(|()| fs::rename(&partial, path));
    result.inspect_err(|_| _ = fs::remove_file(&partial))
}
