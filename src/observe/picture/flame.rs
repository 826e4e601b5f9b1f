//! The profile's bytes in use, as a flame graph with the outermost frames on top.

use super::{Text, WIDTH};
use crate::profile::Snapshot;
use crate::stats::Bytes;
use core::fmt::{self, Formatter};

const ROW: usize = 17;
const NARROWEST: f64 = 2.0;
const LETTER: f64 = 6.7;

type Path<'a> = (Vec<&'a str>, i64);

struct Bar<'a> {
    name: &'a str,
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

/// Frames that every thread starts with, and that tell nothing apart.
fn is_start_up(name: &str) -> bool {
    let name = name.trim_start_matches('<');
    !name.contains("::") || ["std::", "core::", "alloc::"].iter().any(|it| name.starts_with(it))
}

/// Adds a bar for each name at `depth` of `paths`, which are sorted and agree above it.
fn lay_out<'a>(
    paths: &[Path<'a>],
    depth: usize,
    mut left: f64,
    scale: f64,
    bars: &mut Vec<Bar<'a>>,
) {
    for group in paths.chunk_by(|one, other| one.0.get(depth) == other.0.get(depth)) {
        let bytes = group.iter().map(|(_, bytes)| bytes).sum();
        let width = bytes as f64 * scale;
        if let Some(&name) = group[0].0.get(depth).filter(|_| width >= NARROWEST) {
            bars.push(Bar { name, depth, left, width, bytes });
            lay_out(group, depth + 1, left, scale, bars);
        }
        left += width;
    }
}

pub(super) fn draw(f: &mut Formatter<'_>, snapshot: &Snapshot) -> fmt::Result {
    let mut paths: Vec<Path<'_>> = snapshot.paths().into_iter().collect();
    for (names, _) in &mut paths {
        names.drain(..names.iter().position(|name| !is_start_up(name)).unwrap_or(0));
    }
    paths.sort();
    let total: i64 = paths.iter().map(|(_, bytes)| bytes).sum();
    let mut bars = Vec::new();
    lay_out(&paths, 0, 0.0, WIDTH / total.max(1) as f64, &mut bars);

    let height = bars.iter().map(|bar| (bar.depth + 1) * ROW).max().unwrap_or(0);
    write!(f, "<h3>Who has it <small>{} in the profile; ", Bytes(total as usize))?;
    f.write_str("frames under 0.2% are left out")?;
    if snapshot.dropped_samples() != 0 {
        write!(f, "; {} samples were dropped", snapshot.dropped_samples())?;
    }
    write!(f, "</small></h3><svg class=flame viewBox='0 0 {WIDTH} {height}'>")?;
    for Bar { name, depth, left, width, bytes } in bars {
        let (top, hue) = (depth * ROW, hue_of(name));
        write!(f, "<rect x={left:.1} y={top} width={:.1} height=16 ", width - 1.0)?;
        write!(f, "fill='hsl({hue} 85% 74%)'><title>{}: ", Text(name))?;
        write!(f, "{}</title></rect>", Bytes(bytes as usize))?;
        // The end of a name says more than its start.
        let (room, len) = (((width - 6.0) / LETTER) as usize, name.chars().count());
        if room >= 4 {
            let (mark, cut) = if len > room { ("…", len - room + 1) } else { ("", 0) };
            let shown: String = name.chars().skip(cut).collect();
            write!(f, "<text x={:.1} y={}>{mark}{}</text>", left + 3.0, top + 12, Text(&shown))?;
        }
    }
    f.write_str("</svg>\n")
}
