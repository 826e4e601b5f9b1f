//! The profiles that `MILLPOND_PROFILE` writes, and the call sites of the refusal report.

use super::files::{path_from, replace_file};
use crate::accounts::samples;
use crate::host::hooks::scratch;
use crate::profile::{self, Snapshot};
use crate::sys::sync::Ordering::Relaxed;
use crate::sys::sync::{AtomicBool, Futex};
use crate::{settings, sys};
use core::ffi::c_void;
use core::ptr;
use core::time::Duration;

const SITES_NAMED: usize = 5;
/// How long a thread waits for the helper, which may need a lock that will never come free: the
/// waiting thread may hold it, or a thread that a fork left behind.
const PATIENCE: Duration = Duration::from_secs(5);

/// The process in which a helper is writing, or zero.
// ORDERING: Relaxed throughout. The two threads share nothing else.
static WRITING: Futex = Futex::new(0);

#[derive(Clone, Copy)]
enum Job {
    Exit,
    Refusal,
    RefusalAndSites,
}

pub(super) fn at_exit(is_forked: bool) {
    match settings::get().profile {
        Some(_) if is_forked => run_on_helper(Job::Exit),
        Some(_) => run(Job::Exit),
        None => {}
    }
}

/// Names the call sites and writes a profile before it returns: most programs abort as soon as
/// they see the refusal.
pub(super) fn after_refusal(names_sites: bool) {
    if samples::current_run().is_some() && (names_sites || settings::get().profile.is_some()) {
        run_on_helper(if names_sites { Job::RefusalAndSites } else { Job::Refusal });
    }
}

fn run_on_helper(job: Job) {
    extern "C" fn help(job: *mut c_void) -> *mut c_void {
        run([Job::Exit, Job::Refusal, Job::RefusalAndSites][job.addr()]);
        WRITING.store(0, Relaxed);
        WRITING.wake_all();
        ptr::null_mut()
    }
    let (process, deadline) = (sys::process_id(), sys::now() + PATIENCE);
    if WRITING.swap(process, Relaxed) == process {
        return;
    }
    let argument = ptr::without_provenance_mut(job as usize);
    // SAFETY: `help` does not read through its argument.
    if !scratch::with(|| unsafe {
        sys::spawn(c"millpond-report", sys::StackSize::Full, help, argument)
    }) {
        WRITING.store(0, Relaxed);
    }
    while WRITING.load(Relaxed) != 0 && sys::now() < deadline {
        WRITING.wait(process, Some(deadline.saturating_sub(sys::now())));
    }
}

fn run(job: Job) {
    scratch::with(|| {
        let snapshot =
            if let Job::Exit = job { profile::snapshot() } else { Snapshot::take_largest() };
        let Ok(snapshot) = snapshot else { return };
        if let Job::RefusalAndSites = job {
            let sites = snapshot.top_own(SITES_NAMED);
            let lines: String = sites.iter().map(|site| format!("\n {site}")).collect();
            sys::print_error(format_args!("  top call sites{lines}"));
        }
        write(&snapshot, if let Job::Exit = job { "exit" } else { "refusal" });
    });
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
