//! The host's bytes in use and held, by size class.

use super::WIDTH;
use crate::host::{HostReport, RowSize};
use crate::stats::Bytes;
use core::cmp::Reverse;
use core::fmt::{self, Formatter};

const ROWS_DRAWN: usize = 8;
const ROW: usize = 18;
const LEFT: f64 = 110.0;
const LONGEST: f64 = WIDTH - LEFT - 170.0;

pub(super) fn draw(f: &mut Formatter<'_>, report: &HostReport) -> fmt::Result {
    // Each row's name, its bytes in use, and its bytes held.
    let mut rows: Vec<_> = (report.classes.iter())
        .map(|it| (RowSize::Class(it.block_size), it.blocks_in_use * it.block_size, it.slab_bytes))
        .chain([(RowSize::Large, report.large_in_use(), report.large_in_use() + report.pooled)])
        .map(|(size, in_use, held)| (size.to_string(), in_use, held))
        .chain([("free pages".into(), 0, report.buffered)])
        .filter(|&(_, _, held)| held != 0)
        .collect();
    rows.sort_by_key(|&(_, _, held)| Reverse(held));
    if rows.len() > ROWS_DRAWN {
        let rest = rows.split_off(ROWS_DRAWN - 1);
        let (in_use, held) = rest.iter().fold((0, 0), |sum, row| (sum.0 + row.1, sum.1 + row.2));
        rows.push((format!("{} others", rest.len()), in_use, held));
    }
    let most = rows.iter().map(|&(_, _, held)| held).max().unwrap_or(1) as f64;
    write!(f, "<h3>By size class</h3><svg viewBox='0 0 {WIDTH} {}'>", rows.len() * ROW)?;
    for (top, (name, in_use, held)) in (0..).step_by(ROW).zip(rows) {
        let (baseline, length) = (top + 12, |bytes: usize| LONGEST * bytes as f64 / most);
        write!(f, "<text class=end x={} y={baseline}>{name}</text>", LEFT - 6.0)?;
        for (class, bytes) in [("held", held), ("used", in_use)] {
            write!(
                f,
                "<rect class={class} x={LEFT} y={top} width={:.1} height=15 />",
                length(bytes)
            )?;
        }
        let end = LEFT + length(held) + 6.0;
        write!(f, "<text x={end:.1} y={baseline}>{} of {}</text>", Bytes(in_use), Bytes(held))?;
    }
    f.write_str("</svg>\n")
}
