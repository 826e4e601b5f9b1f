//! A heap's use over its whole life, in a fixed number of points.

use crate::sys;
use crate::sys::Locked;
use core::time::Duration;

const MOST_POINTS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Point {
    /// Since the first point.
    pub(crate) time: Duration,
    pub(crate) in_use: usize,
    pub(crate) held: usize,
    pub(crate) limit: Option<usize>,
    /// The process's. It is read less often than the rest.
    pub(crate) resident: Option<usize>,
}

/// Time is cut into periods, each of which keeps its highest point and its last. When the points
/// run out, the periods double. So no spike is lost, nor the level that follows it.
#[derive(Clone)]
pub(crate) struct Points {
    start: Duration,
    /// A period is 2 to the power of this many milliseconds.
    doublings: u32,
    len: usize,
    points: [Point; MOST_POINTS],
}

impl Points {
    const fn new() -> Self {
        // All zero, so that a static of it costs no memory until it is written.
        let blank = Point { time: Duration::ZERO, in_use: 0, held: 0, limit: None, resident: None };
        Self { start: Duration::ZERO, doublings: 0, len: 0, points: [blank; MOST_POINTS] }
    }

    pub(crate) fn all(&self) -> &[Point] {
        &self.points[..self.len]
    }

    fn add(&mut self, point: Point) {
        while self.len == MOST_POINTS {
            (self.doublings, self.len) = (self.doublings + 1, 0);
            (0..MOST_POINTS).for_each(|index| self.add_within_room(self.points[index]));
        }
        self.add_within_room(point);
    }

    fn add_within_room(&mut self, point: Point) {
        let period = |point: &Point| point.time.as_millis() >> self.doublings;
        if let [.., peak, last] = &mut self.points[..self.len]
            && period(peak) == period(&point)
        {
            if (last.held, last.in_use) > (peak.held, peak.in_use) {
                *peak = *last;
            }
            *last = Point { resident: point.resident.or(last.resident), ..point };
        } else {
            (self.points[self.len], self.len) = (point, self.len + 1);
        }
    }
}

pub(crate) struct Timeline(Locked<Points>);

impl Timeline {
    pub(crate) const fn new() -> Self {
        Self(Locked::new(Points::new()))
    }

    #[cfg(feature = "cuda")]
    pub(crate) fn note(&self, in_use: usize, held: usize, limit: Option<usize>) {
        self.note_with_resident(in_use, held, limit, None);
    }

    /// Adds the present, unless another thread is doing so.
    pub(crate) fn note_with_resident(
        &self,
        in_use: usize,
        held: usize,
        limit: Option<usize>,
        resident: Option<usize>,
    ) {
        let Some(mut points) = self.0.try_lock() else { return };
        let now = sys::now();
        if points.len == 0 {
            points.start = now;
        }
        let time = now.saturating_sub(points.start);
        points.add(Point { time, in_use, held, limit, resident });
    }

    pub(crate) fn copy(&self) -> Points {
        self.0.lock().clone()
    }

    pub(crate) fn lock_for_fork(&self) {
        self.0.lock_for_fork();
    }

    pub(crate) fn unlock_after_fork(&self) {
        self.0.unlock_after_fork();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_life_keeps_its_spike_its_end_and_its_order() {
        let mut points = Points::new();
        let at = |millis: u64| Point {
            time: Duration::from_millis(millis),
            in_use: 0,
            held: if millis == 31_337 { 1 << 30 } else { 1000 },
            limit: None,
            resident: None,
        };
        (0..100_000).for_each(|millis| points.add(at(millis)));
        assert!(points.all().contains(&at(31_337)) && points.all().ends_with(&[at(99_999)]));
        assert!(points.all().is_sorted_by_key(|point| point.time));
        assert!(points.all().len() >= MOST_POINTS / 2);
    }
}
