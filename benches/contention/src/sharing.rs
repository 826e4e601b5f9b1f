//! From each thread's writes to the figures of one row.

use core::writes::Writes;
use std::cmp::Reverse;
use std::path::Path;

/// One cache line, over all threads.
struct Line {
    locks: u64,
    /// Writes by any thread but the one that wrote it most. Only these can make the line move.
    shared: u64,
    place: String,
}

pub struct Sharing(Vec<Line>);

impl Sharing {
    pub const HEADINGS: [&str; 5] = [
        "Locks per 1,000 calls",
        "On the busiest",
        "Shared writes per 1,000 calls",
        "On the busiest",
        "Which is written in",
    ];

    pub fn of(mut writes: Vec<(usize, Writes)>) -> Self {
        writes.sort_by_key(|(line, writes)| (*line, Reverse(writes.all)));
        let line = |threads: &[(usize, Writes)]| {
            let place = threads.get(1).unwrap_or(&threads[0]).1.place;
            let file = Path::new(place.file()).file_name().unwrap_or_default();
            Line {
                locks: threads.iter().map(|(_, writes)| writes.locks).sum(),
                shared: threads[1..].iter().map(|(_, writes)| writes.all).sum(),
                place: format!("{}:{}", file.display(), place.line()),
            }
        };
        Self(writes.chunk_by(|one, other| one.0 == other.0).map(line).collect())
    }

    /// How often something happened per thousand calls, and the busiest line's share of that.
    fn rate_and_share(&self, calls: u64, count: fn(&Line) -> u64) -> String {
        let all = self.0.iter().map(count).sum::<u64>() as f64;
        let most = self.0.iter().map(count).max().unwrap_or(0) as f64;
        format!("{:.2} | {:.1}%", 1000.0 * all / calls as f64, 100.0 * most / all.max(1.0))
    }

    pub fn cells(&self, calls: u64) -> String {
        let busiest = self.0.iter().max_by_key(|line| line.shared).map_or("", |line| &line.place);
        let [locks, shared] = [|line: &Line| line.locks, |line: &Line| line.shared]
            .map(|count| self.rate_and_share(calls, count));
        format!("{locks} | {shared} | {busiest}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::panic::Location;

    #[test]
    fn only_the_writes_of_a_lines_other_threads_are_shared() {
        let writes = |line, all, locks| (line, Writes { all, locks, place: Location::caller() });
        let threads = [writes(1, 900, 30), writes(2, 6, 5), writes(3, 2, 0), writes(2, 50, 5)];
        let cells = Sharing::of([&threads[..], &[writes(3, 2, 0)]].concat()).cells(2000);
        assert!(cells.starts_with("20.00 | 75.0% | 4.00 | 75.0% | sharing.rs:"), "{cells}");
    }
}
