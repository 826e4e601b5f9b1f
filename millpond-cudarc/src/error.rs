//! Why the hook is not in place.

use millpond::device::DeviceError;
use std::fmt;

/// A failure of [`install`](crate::install). After one, every call still goes to the driver.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum InstallError {
    /// The system is not 64-bit Linux with glibc.
    UnsupportedSystem,
    /// There is no usable driver, or it has no device.
    Device(DeviceError),
    /// cudarc's calls go past the hook.
    #[non_exhaustive]
    Bypassed {
        /// The first driver function whose call did not arrive.
        function: &'static str,
        /// Why the library that cudarc finds under `dynamic-loading` could not be loaded, if so.
        shim_failure: Option<String>,
    },
}

impl fmt::Display for InstallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::UnsupportedSystem => f.write_str(
                "millpond-cudarc needs 64-bit Linux with glibc; here, ignore this error and cudarc \
                 keeps the driver's pool",
            ),
            Self::Device(error) => error.fmt(f),
            Self::Bypassed { function, shim_failure: Some(failure) } => write!(
                f,
                "cudarc's {function} goes past the hook, because {failure}; mend that, or build \
                 cudarc with `dynamic-linking`"
            ),
            Self::Bypassed { function, shim_failure: None } => write!(
                f,
                "cudarc's {function} goes past the hook, because another libcuda was loaded \
                 first; take it out of LD_PRELOAD, or build cudarc with `dynamic-linking` and put \
                 millpond-cudarc in the executable, not in a shared library"
            ),
        }
    }
}

impl std::error::Error for InstallError {}
