//! A map from address ranges to values, which costs memory by the range and not by the byte.

use std::collections::BTreeMap;
use std::ops::Range;

/// Disjoint ranges, by their start.
#[derive(Clone)]
pub(super) struct Ranges<V>(BTreeMap<usize, (usize, V)>);

impl<V> Default for Ranges<V> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<V: Clone> Ranges<V> {
    pub(super) fn set(&mut self, range: Range<usize>, value: V) {
        self.clear(range.clone());
        self.0.insert(range.start, (range.end, value));
    }

    pub(super) fn clear(&mut self, range: Range<usize>) {
        self.cut_at(range.start);
        self.cut_at(range.end);
        while let Some((&start, _)) = self.0.range(range.clone()).next() {
            self.0.remove(&start);
        }
    }

    /// The parts of `range` that have a value, in order.
    pub(super) fn within(&self, range: Range<usize>) -> impl Iterator<Item = (Range<usize>, &V)> {
        let first = self.0.range(..=range.start).next_back().map_or(range.start, |(&at, _)| at);
        self.0
            .range(first..range.end)
            .map(move |(&start, (end, value))| (start.max(range.start)..range.end.min(*end), value))
            .filter(|(part, _)| !part.is_empty())
    }

    fn cut_at(&mut self, at: usize) {
        if let Some((_, (end, value))) = self.0.range_mut(..at).next_back()
            && *end > at
        {
            let tail = (std::mem::replace(end, at), value.clone());
            self.0.insert(at, tail);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_range_cuts_into_earlier_ones() {
        let mut ranges = Ranges::default();
        ranges.set(0..10, 'a');
        ranges.set(20..30, 'b');
        ranges.set(5..25, 'c');
        ranges.clear(12..14);
        let parts: Vec<_> = ranges.within(2..28).collect();
        assert_eq!(parts, [(2..5, &'a'), (5..12, &'c'), (14..25, &'c'), (25..28, &'b')]);
        assert_eq!(ranges.within(12..14).count(), 0);
    }
}
