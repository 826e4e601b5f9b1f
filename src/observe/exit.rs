//! The stats, the profile and the picture that the settings ask for at exit.

use super::files::{path_from, replace_file, with_process_id};
use super::{picture, unhindered};
use crate::{host, settings, sys};

/// Does nothing in a program that never used a heap.
pub(crate) extern "C" fn write_at_exit() {
    let Some(first_process) = host::started_in() else { return };
    let settings = settings::get();
    if !settings.stats && settings.profile.is_none() && settings.picture.is_none() {
        return;
    }
    let (report, is_forked) = (host::report(), first_process != sys::process_id());
    #[cfg(feature = "profile")]
    super::profile_files::at_exit(is_forked);
    if is_forked {
        return;
    }
    // Every program that a preloaded one starts has the same settings.
    let process = is_preloaded().then(sys::process_id);
    if settings.stats {
        let stats = report.stats;
        match process {
            Some(id) => {
                sys::print_error(format_args!("millpond: host heap of process {id}\n{stats}"))
            }
            None => sys::print_error(format_args!("millpond: host heap\n{stats}")),
        }
        #[cfg(feature = "cuda")]
        crate::device::DeviceHeap::for_each(|name, heap| {
            sys::print_error(format_args!("millpond: device {name}\n{}", heap.stats()));
        });
    }
    if let Some(path) = &settings.picture {
        unhindered(|| {
            let page = picture::Page::with(report).to_string();
            let path = process.into_iter().fold(path_from(path), with_process_id);
            if let Err(error) = replace_file(&path, page.as_bytes()) {
                let path = path.display();
                sys::print_error(format_args!(
                    "millpond: MILLPOND_PICTURE: cannot write {path}: {error}"
                ));
            }
        });
    }
}

fn is_preloaded() -> bool {
    #[cfg(target_os = "linux")]
    return host::process::serves_c() && sys::c_library::is_in_shared_library();
    #[cfg(not(target_os = "linux"))]
    false
}
