//! The profile's bytes in use: its top call sites, and flame graphs with the outermost frames on top.

use super::{Text, WIDTH};
use crate::profile::paths::{Detail, Paths};
use crate::profile::{Snapshot, name};
use crate::stats::Bytes;
use core::fmt::{self, Formatter};

const SITES_LISTED: usize = 5;
const ROW: usize = 17;
const NARROWEST: f64 = 2.0;
/// With the length of a name, this bounds the page.
const MOST_BARS: usize = 1000;
const LETTER: f64 = 6.7;

struct Bar {
    step: u32,
    depth: usize,
    left: f64,
    width: f64,
    bytes: i64,
}

/// A warm hue that depends only on `name`.
fn hue_of(name: &str) -> u32 {
    let mix = |hash: u32, byte: u8| (hash ^ u32::from(byte)).wrapping_mul(16_777_619);
    10 + name.bytes().fold(7, mix) % 45
}

/// The widest bars first, so that no bar comes without the one above it.
fn lay_out(paths: &[(Vec<u32>, i64)], scale: f64) -> Vec<Bar> {
    let mut bars = Vec::new();
    // The bars that could come next, each with its paths. They do not overlap, so they are few.
    let mut open = Vec::new();
    let mut rest = Some((paths, 0, 0.0));
    while let Some((paths, depth, mut left)) = rest.filter(|_| bars.len() < MOST_BARS) {
        for group in paths.chunk_by(|one, other| one.0.get(depth) == other.0.get(depth)) {
            let bytes = group.iter().map(|(_, bytes)| bytes).sum();
            let width = bytes as f64 * scale;
            if let Some(&step) = group[0].0.get(depth).filter(|_| width >= NARROWEST) {
                open.push((group, Bar { step, depth, left, width, bytes }));
            }
            left += width;
        }
        let widest = (0..open.len()).max_by_key(|&at| open[at].1.bytes);
        rest = widest.map(|at| open.swap_remove(at)).map(|(group, bar)| {
            let below = (group, bar.depth + 1, bar.left);
            bars.push(bar);
            below
        });
    }
    bars
}

pub(super) fn draw(f: &mut Formatter<'_>, snapshot: &Snapshot) -> fmt::Result {
    write!(f, "<h3>Who has it <small>{} in the profile", Bytes(snapshot.bytes_in_use() as usize))?;
    if snapshot.dropped_samples() != 0 {
        write!(f, "; {} samples were dropped", snapshot.dropped_samples())?;
    }
    f.write_str("; runtimes are folded, and narrow frames left out</small></h3>")?;
    draw_graph(f, &Paths::of(snapshot, Detail::Folded))?;
    f.write_str("<table>")?;
    for site in snapshot.top_own(SITES_LISTED) {
        let function = name::shortened(&site.function, 80);
        write!(f, "<tr><td class=size>{}<td>{}<td>", Bytes(site.bytes as usize), Text(&function))?;
        if let (Some(file), Some(line)) = (&site.file, site.line) {
            write!(f, "{}:{line}", Text(&name::short_path(file)))?;
        }
    }
    f.write_str("</table><details><summary>Every frame</summary>")?;
    draw_graph(f, &Paths::of(snapshot, Detail::Full))?;
    f.write_str("</details>\n")
}

fn draw_graph(f: &mut Formatter<'_>, paths: &Paths<'_>) -> fmt::Result {
    let total: i64 = paths.all.iter().map(|(_, bytes)| bytes).sum();
    let bars = lay_out(&paths.all, WIDTH / total.max(1) as f64);
    let height = bars.iter().map(|bar| (bar.depth + 1) * ROW).max().unwrap_or(0);
    write!(f, "<svg class=flame viewBox='0 0 {WIDTH} {height}'>")?;
    for Bar { step, depth, left, width, bytes } in bars {
        let (step, top) = (&paths.steps[step as usize], depth * ROW);
        write!(f, "<rect x={left:.1} y={top} width={:.1} height=16 ", width - 1.0)?;
        match step.is_runtime {
            true => f.write_str("class=runtime>")?,
            false => write!(f, "fill='hsl({} 85% 74%)'>", hue_of(&step.label))?,
        }
        write!(f, "<title>{}: {}</title></rect>", Text(&step.label), Bytes(bytes as usize))?;
        let room = ((width - 6.0) / LETTER) as usize;
        if room >= 4 {
            let shown = name::shortened(&step.label, room);
            write!(f, "<text x={:.1} y={}>{}</text>", left + 3.0, top + 12, Text(&shown))?;
        }
    }
    f.write_str("</svg>\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_the_bound_the_narrowest_bars_go() {
        let path = |first: u32| [first; 100].into();
        let paths: Vec<_> = (0..20).map(|first| (path(first), i64::from(first) + 10)).collect();
        let bars = lay_out(&paths, 1.0);
        assert_eq!(bars.len(), MOST_BARS);
        assert!(bars.iter().all(|bar| bar.step >= 10));
    }
}
