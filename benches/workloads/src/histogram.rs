//! Times of single calls, kept without allocating.

use std::hint::black_box;
use std::time::Instant;

/// Each doubling has 2^5 buckets, so a percentile is at most 1/32 too high.
const PRECISION: u32 = 5;

pub struct Histogram {
    counts: [u32; 64 << PRECISION],
    max: u64,
}

impl Histogram {
    pub fn new() -> Self {
        Self { counts: [0; _], max: 0 }
    }

    /// Times `call`, with one reading of the clock included.
    pub fn time<T>(&mut self, call: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = black_box(call());
        self.record(start.elapsed().as_nanos() as u64);
        result
    }

    fn record(&mut self, nanos: u64) {
        self.counts[bucket(nanos)] += 1;
        self.max = self.max.max(nanos);
    }

    pub fn max_nanos(&self) -> u64 {
        self.max
    }

    /// The time that at most one call in `one_in` exceeded.
    pub fn tail_nanos(&self, one_in: u32) -> u64 {
        let allowed = self.counts.iter().sum::<u32>() / one_in;
        let mut seen = 0;
        let found = self.counts.iter().rposition(|count| {
            seen += count;
            seen > allowed
        });
        highest_in(found.expect("no call was timed")).min(self.max)
    }
}

fn bucket(nanos: u64) -> usize {
    let shift = nanos.max(1).ilog2().saturating_sub(PRECISION);
    ((shift as usize) << PRECISION) + (nanos >> shift) as usize
}

fn highest_in(bucket: usize) -> u64 {
    let shift = (bucket >> PRECISION).saturating_sub(1);
    ((bucket - (shift << PRECISION) + 1) as u64 * (1 << shift)) - 1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_rounds_up_by_a_thirty_second_at_most() {
        for nanos in (0..5000).chain([999_999, 1 << 30, (1 << 40) - 1]) {
            assert!((nanos..=nanos + nanos / 32).contains(&highest_in(bucket(nanos))), "{nanos}");
        }
    }

    #[test]
    fn the_tail_leaves_out_one_call_in_so_many() {
        let mut histogram = Histogram::new();
        (0..19_997).for_each(|_| histogram.record(20));
        [50, 7000, 90_000].into_iter().for_each(|nanos| histogram.record(nanos));
        assert_eq!((histogram.tail_nanos(10_000), histogram.max_nanos()), (50, 90_000));
    }
}
