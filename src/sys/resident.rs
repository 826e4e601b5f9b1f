//! How much of the process is in physical memory.

use super::lines::status_fields;

/// All that is resident, mapped files included. `None` if the system does not say.
pub(crate) fn resident_bytes() -> Option<usize> {
    #[cfg(all(any(target_os = "macos", windows), target_pointer_width = "64", not(miri)))]
    return super::os::threads::resident_bytes();
    #[cfg(not(all(any(target_os = "macos", windows), target_pointer_width = "64", not(miri))))]
    sum_of([b"VmRSS:"])
}

/// What is resident and has no file to go back to, so that only swap could take it.
pub(crate) fn anonymous_bytes() -> Option<usize> {
    sum_of([b"RssAnon:", b"RssShmem:"])
}

fn sum_of<const N: usize>(names: [&[u8]; N]) -> Option<usize> {
    let kibibytes: Option<u64> = status_fields(names, 10).into_iter().sum();
    usize::try_from(kibibytes? << 10).ok()
}
