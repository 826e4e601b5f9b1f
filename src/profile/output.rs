//! The profiles that `MILLPOND_PROFILE` writes, and the call sites of the refusal report.

use super::{Snapshot, samples, scratch};
use crate::observe::{path_from, replace_file};
use crate::sys::sync::Ordering::Relaxed;
use crate::sys::sync::{AtomicBool, Futex};
use crate::{settings, sys};
use core::ffi::c_void;
use core::ptr;
use core::time::Duration;

const SITES_NAMED: usize = 5;
/// How long a refused thread waits for its profile. It may hold a lock that the writer needs.
const PATIENCE: Duration = Duration::from_secs(5);

/// One while a thread is writing for a refusal.
// ORDERING: Relaxed throughout. The two threads share nothing else.
static WRITING: Futex = Futex::new(0);

pub(crate) fn at_exit() {
    scratch::with(|| Snapshot::take().map(|snapshot| write(&snapshot, "exit")).ok());
}

/// Has another thread name the call sites and write a profile, and waits for it: most programs
/// abort as soon as they see the refusal.
pub(crate) fn after_refusal(names_sites: bool) {
    extern "C" fn run(names_sites: *mut c_void) -> *mut c_void {
        scratch::with(|| {
            let Ok(snapshot) = Snapshot::take() else { return };
            if !names_sites.is_null() {
                let sites = snapshot.top(SITES_NAMED);
                let lines: String = sites.iter().map(|site| format!("\n {site}")).collect();
                sys::print_error(format_args!("  top call sites{lines}"));
            }
            write(&snapshot, "refusal");
        });
        WRITING.store(0, Relaxed);
        WRITING.wake_all();
        ptr::null_mut()
    }
    let is_wanted = names_sites || settings::get().profile.is_some();
    if !is_wanted || samples::current_run().is_none() || WRITING.swap(1, Relaxed) != 0 {
        return;
    }
    let (deadline, argument) =
        (sys::now() + PATIENCE, ptr::without_provenance_mut(names_sites.into()));
    // SAFETY: `run` does not read through its argument.
    let spawn = || unsafe { sys::spawn(c"millpond-report", sys::Stack::Full, run, argument) };
    if !scratch::with(spawn) {
        WRITING.store(0, Relaxed);
    }
    while WRITING.load(Relaxed) != 0 && sys::now() < deadline {
        WRITING.wait(1, Some(deadline.saturating_sub(sys::now())));
    }
}

fn write(snapshot: &Snapshot, occasion: &str) {
    static HAS_COMPLAINED: AtomicBool = AtomicBool::new(false);
    let Some(prefix) = &settings::get().profile else { return };
    let mut path = path_from(prefix).into_os_string();
    path.push(format!(".{}.{occasion}.pb.gz", sys::process_id()));
    let mut bytes = Vec::new();
    let result =
        snapshot.write_pprof(&mut bytes).and_then(|()| replace_file(path.as_ref(), &bytes));
    // ORDERING: Relaxed. It only picks who prints.
    if let Err(error) = result
        && !HAS_COMPLAINED.swap(true, Relaxed)
    {
        let path = path.display();
        sys::print_error(format_args!("millpond: MILLPOND_PROFILE: cannot write {path}: {error}"));
    }
}
