//! The stats, the profile and the picture that the settings ask for at exit.

use super::files::{path_from, replace_file};
use super::picture;
use crate::{host, settings, sys};

/// Room for drawing the picture at exit, when the heap may be full.
const ROOM_AT_EXIT: usize = 32 << 20;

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
    if settings.stats {
        sys::print_error(format_args!("millpond: host heap\n{}", report.stats));
        #[cfg(feature = "cuda")]
        crate::device::DeviceHeap::for_each(|name, heap| {
            sys::print_error(format_args!("millpond: device {name}\n{}", heap.stats()));
        });
    }
    if let Some(path) = &settings.picture {
        let roomy = |limit: usize| limit.max(report.stats.bytes_held.saturating_add(ROOM_AT_EXIT));
        let page = picture::Page::with(report.clone());
        host::limit::set(report.stats.bytes_limit.map(roomy));
        let path = path_from(path);
        if let Err(error) = replace_file(&path, page.to_string().as_bytes()) {
            let path = path.display();
            sys::print_error(format_args!(
                "millpond: MILLPOND_PICTURE: cannot write {path}: {error}"
            ));
        }
    }
}
