//! A limit as it was typed, and what it comes to on this machine.

use core::fmt;

use crate::stats::Bytes;

/// A cap on held bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Limit {
    Bytes(usize),
    Share(Share),
}

impl Limit {
    /// The limit in bytes, where `total` bytes exist.
    #[cfg(any(feature = "cuda", test))]
    pub(crate) fn resolve(self, total: usize) -> usize {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Share(share) => share.of(total),
        }
    }
}

/// More than nothing and at most everything, in hundredths of a percent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Share(u16);

impl Share {
    const WHOLE: u16 = 10_000;
    /// Leaves a tenth for stacks, code and whatever else the limit does not count.
    pub(crate) const AUTO: Self = Self(9_000);

    pub(super) fn from_hundredths(hundredths: u64) -> Option<Self> {
        u16::try_from(hundredths).ok().filter(|n| (1..=Self::WHOLE).contains(n)).map(Self)
    }

    /// This share of `total`, rounded down.
    pub(crate) fn of(self, total: usize) -> usize {
        (total as u128 * u128::from(self.0) / u128::from(Self::WHOLE)) as usize
    }
}

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.0 / 100, self.0 % 100) {
            (whole, 0) => write!(f, "{whole}%"),
            (whole, part) if part.is_multiple_of(10) => write!(f, "{whole}.{}%", part / 10),
            (whole, part) => write!(f, "{whole}.{part:02}%"),
        }
    }
}

/// Where the host heap's limit came from, for the refusal report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LimitOrigin {
    /// A call of `set_limit`.
    Code,
    /// A size in `MILLPOND_LIMIT`.
    Variable,
    /// A share in `MILLPOND_LIMIT`, of the tightest cgroup limit.
    Cgroup { share: Share, total: usize },
    /// A share in `MILLPOND_LIMIT`, where no cgroup is tighter than the machine.
    Physical { share: Share, total: usize },
    /// A share in `MILLPOND_LIMIT`, where the system gives no total. It caps nothing.
    UnknownTotal { share: Share },
}

impl LimitOrigin {
    pub(crate) fn share_and_total(self) -> Option<(Share, usize)> {
        match self {
            Self::Cgroup { share, total } | Self::Physical { share, total } => Some((share, total)),
            Self::Code | Self::Variable | Self::UnknownTotal { .. } => None,
        }
    }
}

impl fmt::Display for LimitOrigin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Code => f.write_str("set_limit"),
            Self::Variable => f.write_str("MILLPOND_LIMIT"),
            Self::Cgroup { share, total } => {
                write!(f, "MILLPOND_LIMIT, {share} of the cgroup's {}", Bytes(total))
            }
            Self::Physical { share, total } => {
                write!(f, "MILLPOND_LIMIT, {share} of the machine's {}", Bytes(total))
            }
            Self::UnknownTotal { share } => {
                write!(f, "MILLPOND_LIMIT, {share} of a total that the system does not give")
            }
        }
    }
}

/// What a share in `MILLPOND_LIMIT` comes to. Of an unknown total, that is `usize::MAX`.
pub(crate) fn share_of_memory(
    share: Share,
    cgroup: Option<usize>,
    physical: Option<usize>,
) -> (usize, LimitOrigin) {
    match (cgroup, physical) {
        (Some(total), _) if physical.is_none_or(|physical| total <= physical) => {
            (share.of(total), LimitOrigin::Cgroup { share, total })
        }
        (_, Some(total)) => (share.of(total), LimitOrigin::Physical { share, total }),
        (_, None) => (usize::MAX, LimitOrigin::UnknownTotal { share }),
    }
}
