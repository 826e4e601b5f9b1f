//! Stratified sampling: one unit, at random, from each stretch of equal length.
//!
//! Every unit has the same chance, so estimates are unbiased, and no period in a program can line
//! up with the choice. A steady leak's error is far smaller than with independent draws.

use crate::sys;
use core::cell::Cell;

#[derive(Clone, Copy)]
pub(crate) struct Strata {
    /// The units before the next chosen one.
    gap: u64,
    /// The units after it, to the end of its stretch.
    rest: u64,
}

impl Strata {
    pub(crate) const UNSTARTED: Self = Self { gap: 0, rest: u64::MAX };

    pub(crate) fn gap(self) -> u64 {
        self.gap
    }

    /// The choice in the stretch that starts `offset` units from now.
    fn draw(offset: u64, length: u64) -> Self {
        let chosen = ((u128::from(random()) * u128::from(length)) >> 64) as u64;
        Self { gap: offset + chosen, rest: length - 1 - chosen }
    }

    /// Moves on by `units`, in stretches of `length`, and returns how many of them are chosen.
    pub(crate) fn advance(strata: &Cell<Self>, units: u64, length: u64) -> u64 {
        let mut next = strata.get();
        if next.rest == Self::UNSTARTED.rest {
            next = Self::draw(0, length);
        }
        let mut hits = 0;
        while next.gap < units {
            hits += 1;
            next = Self::draw(next.gap + 1 + next.rest, length);
        }
        strata.set(Self { gap: next.gap - units, ..next });
        hits
    }
}

/// SplitMix64, seeded for each thread.
fn random() -> u64 {
    std::thread_local!(static STATE: Cell<u64> = const { Cell::new(0) });
    let state = match STATE.get() {
        0 => sys::now().as_nanos() as u64 ^ (sys::current_thread() as u64).rotate_left(32),
        state => state.wrapping_add(0x9E37_79B9_7F4A_7C15),
    };
    STATE.set(state);
    let mixed = (state ^ state >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    mixed ^ mixed >> 31
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_stretch_has_one_choice() {
        let strata = Cell::new(Strata::UNSTARTED);
        for _ in 0..1000 {
            assert_eq!(
                [3, 50, 47].map(|units| Strata::advance(&strata, units, 100)).iter().sum::<u64>(),
                1
            );
        }
    }

    #[test]
    fn every_position_is_as_likely_even_right_after_the_start() {
        let mut chosen = [0; 8];
        for _ in 0..40_000 {
            let strata = Cell::new(Strata::UNSTARTED);
            chosen.iter_mut().for_each(|count| *count += Strata::advance(&strata, 1, 4));
        }
        // The bounds are seven standard deviations away.
        assert!(chosen.iter().all(|count| (9400..10_600).contains(count)), "{chosen:?}");
    }
}
