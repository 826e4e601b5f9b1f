//! Why a request failed.

use core::fmt;

/// A refused request, with the numbers behind the refusal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AllocError {
    /// The request does not fit under the limit at present.
    OverLimit {
        /// Bytes asked of the limit.
        requested: usize,
        /// Bytes held at that moment.
        held: usize,
        /// The cap that applied.
        limit: usize,
    },
    /// The backend has no memory for the request at present.
    Exhausted {
        /// Bytes asked of the backend.
        requested: usize,
    },
    /// The request could not be served even if everything were freed.
    TooLarge {
        /// Bytes asked for.
        requested: usize,
        /// The most that the limit or the backend could ever grant.
        most: usize,
    },
    /// The source cannot do this, such as resize a block or meet an alignment.
    Unsupported,
    /// The backend failed in a way that freeing memory does not cure.
    Backend {
        /// The backend's own error code.
        code: i32,
    },
}

impl AllocError {
    /// Whether the same request may succeed once memory has been freed.
    pub const fn is_temporary(self) -> bool {
        matches!(self, Self::OverLimit { .. } | Self::Exhausted { .. })
    }
}

impl fmt::Display for AllocError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::OverLimit { requested, held, limit } => write!(
                f,
                "{requested} more bytes would pass the limit: {held} of {limit} are held; \
                 free memory or raise the limit"
            ),
            Self::Exhausted { requested } => {
                write!(f, "the system has no memory left for {requested} more bytes")
            }
            Self::TooLarge { requested, most } => {
                write!(f, "{requested} bytes can never be granted: the most possible is {most}")
            }
            Self::Unsupported => f.write_str("this source does not support the operation"),
            Self::Backend { code } => write!(f, "the backend failed with error code {code}"),
        }
    }
}

impl core::error::Error for AllocError {}
