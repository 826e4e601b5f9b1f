//! How free ranges are divided into bins by size.

use core::fmt;

pub(super) const MAX_BINS: usize = 64;

/// Ascending size bounds that cut a [`Buffered`](super::Buffered) layer's free ranges into bins.
///
/// A range goes to the first bin whose bound is at least its size. One more bin takes the rest.
/// The plan changes how fast the best fit is found, never which range it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct DivisionPlan {
    bounds: [usize; MAX_BINS - 1],
    len: usize,
}

impl DivisionPlan {
    /// The powers of two from 512 B to 1 GiB.
    pub const DEFAULT: Self = {
        let mut plan = Self { bounds: [usize::MAX; MAX_BINS - 1], len: 0 };
        while plan.len <= 21 {
            plan.bounds[plan.len] = 512 << plan.len;
            plan.len += 1;
        }
        plan
    };

    /// Four bins for each doubling from `unit` up, so that most have only a range or two.
    pub(crate) const fn fine(unit: usize) -> Self {
        let mut plan = Self { bounds: [usize::MAX; MAX_BINS - 1], len: 0 };
        let mut units = 1usize;
        while plan.len < MAX_BINS - 1 {
            plan.bounds[plan.len] = units * unit;
            plan.len += 1;
            units += 1 << units.ilog2().saturating_sub(2);
        }
        plan
    }

    /// A plan with these bounds: 1 to 63 of them, above zero and strictly ascending.
    pub const fn new(bounds: &[usize]) -> Result<Self, PlanError> {
        if bounds.is_empty() || bounds.len() >= MAX_BINS {
            return Err(PlanError::Count { bounds: bounds.len() });
        }
        let mut plan = Self { bounds: [usize::MAX; MAX_BINS - 1], len: 0 };
        let mut previous = 0;
        while plan.len < bounds.len() {
            let bound = bounds[plan.len];
            if bound <= previous {
                return Err(PlanError::NotAscending { index: plan.len, bound, previous });
            }
            plan.bounds[plan.len] = bound;
            plan.len += 1;
            previous = bound;
        }
        Ok(plan)
    }

    /// The bounds, as they were given.
    pub fn bounds(&self) -> &[usize] {
        &self.bounds[..self.len]
    }

    #[inline]
    pub(super) fn bin_of(&self, size: usize) -> usize {
        // Unused bounds are the largest number, so the search takes the same steps for any plan.
        [32, 16, 8, 4, 2, 1]
            .into_iter()
            .fold(0, |bin, step| bin + step * usize::from(self.bounds[bin + step - 1] < size))
    }
}

impl Default for DivisionPlan {
    fn default() -> Self {
        Self::DEFAULT
    }
}

impl fmt::Debug for DivisionPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DivisionPlan").field(&self.bounds()).finish()
    }
}

/// Why some bounds are not a [`DivisionPlan`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PlanError {
    /// There are no bounds, or more than 63.
    Count {
        /// How many were given.
        bounds: usize,
    },
    /// A bound is zero, or not above the one before it.
    NotAscending {
        /// Its position.
        index: usize,
        /// Its value.
        bound: usize,
        /// The value that it has to exceed.
        previous: usize,
    },
}

impl fmt::Display for PlanError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Count { bounds } => {
                write!(f, "a division plan takes 1 to {} bounds, not {bounds}", MAX_BINS - 1)
            }
            Self::NotAscending { index, bound, previous } => write!(
                f,
                "bound {index} of the division plan is {bound}, and must be above {previous}"
            ),
        }
    }
}

impl core::error::Error for PlanError {}
