//! How much the first waiter lets later requests take.
//!
//! If they took what they liked, a large request would starve among small ones. If they took
//! nothing, a thread that needs a little before it can free a lot would never get there, and one
//! hopeless request would stop the whole program. So the claim follows what use does:
//!
//! | Since use last fell | Later requests |
//! |---|---|
//! | A moment | All wait, and what is freed piles up |
//! | Longer | May raise use a little above its lowest |
//! | The whole *quiet time* | All pass for half of that time. Then the claim starts again, with the quiet time doubled, so that slow holders and long jobs both get their turn. |
//!
//! A waiter that is refused leaves its claim to the next. If each began anew, a stream of hopeless
//! requests would never reach the last row.

use core::time::Duration;

const MOMENT: Duration = Duration::from_millis(20);
const LONGEST_FIRST_QUIET: Duration = Duration::from_millis(250);
const LONGEST_QUIET: Duration = Duration::from_secs(4);
/// A few refills of a thread's cache.
const LEAST_SLACK: usize = 256 << 10;

/// A ceiling that holds nobody back.
pub(super) const OPEN: usize = usize::MAX;

pub(super) struct Claim {
    first_quiet: Duration,
    quiet: Duration,
    lowest_use: usize,
    fell_at: Duration,
    open_until: Option<Duration>,
    ceiling: usize,
}

impl Claim {
    pub(super) fn new(patience: Duration, in_use: usize, now: Duration) -> Self {
        let quiet = (patience / 8).clamp(MOMENT, LONGEST_FIRST_QUIET);
        let (lowest_use, fell_at) = (in_use, now);
        Self { first_quiet: quiet, quiet, lowest_use, fell_at, open_until: None, ceiling: OPEN }
    }

    /// The claim after its waiter was refused, which shows that the long rounds did not help.
    pub(super) fn left_over(self) -> Self {
        Self { quiet: self.first_quiet, ..self }
    }

    /// The use up to which later requests may go, and whether that has risen since the last call.
    pub(super) fn renew(&mut self, size: usize, in_use: usize, now: Duration) -> (usize, bool) {
        let ceiling = self.find_ceiling(size, in_use, now);
        (ceiling, core::mem::replace(&mut self.ceiling, ceiling) < ceiling)
    }

    fn find_ceiling(&mut self, size: usize, in_use: usize, now: Duration) -> usize {
        if let Some(end) = self.open_until {
            if now < end {
                return OPEN;
            }
            self.quiet = (2 * self.quiet).min(LONGEST_QUIET);
            (self.lowest_use, self.fell_at, self.open_until) = (in_use, now, None);
        }
        // A smaller fall would never add up to the request.
        if self.lowest_use.saturating_sub(in_use) > size / 1024 {
            (self.lowest_use, self.fell_at) = (in_use, now);
        }
        match now.saturating_sub(self.fell_at) {
            time if time < MOMENT => 0,
            time if time < self.quiet => self.lowest_use.saturating_add(LEAST_SLACK.max(size / 32)),
            _ => {
                self.open_until = Some(now + self.quiet / 2);
                OPEN
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn ceilings<const N: usize>(millis_and_use: [(u64, usize); N]) -> [usize; N] {
        let mut claim = Claim::new(Duration::from_millis(800), 60 * MIB, Duration::ZERO);
        millis_and_use
            .map(|(at, used)| claim.renew(32 * MIB, used * MIB, Duration::from_millis(at)).0)
    }

    #[test]
    fn nobody_passes_while_use_falls() {
        assert_eq!(ceilings([(0, 60), (90, 59), (180, 58), (270, 57), (285, 58)]), [0; 5]);
    }

    #[test]
    fn a_standstill_lets_a_little_pass_and_then_everything() {
        assert_eq!(ceilings([(10, 50), (40, 50), (110, 50), (155, 40)]), [0, 51 * MIB, OPEN, OPEN]);
    }

    #[test]
    fn each_round_is_twice_as_long() {
        let found = ceilings([(100, 60), (150, 62), (349, 62), (350, 62), (449, 62), (450, 62)]);
        assert_eq!(found, [OPEN, 0, 63 * MIB, OPEN, OPEN, 0]);
    }
}
