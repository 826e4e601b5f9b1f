//! Bytes in use, held and resident over time, against the limit.

use super::WIDTH;
use crate::accounts::Point;
use crate::stats::Bytes;
use core::fmt::{self, Formatter};

const LEFT: f64 = 74.0;
const TOP: f64 = 8.0;
const BOTTOM: f64 = 178.0;
const GRID_LINES: usize = 4;

type Figure = fn(&Point) -> usize;

pub(super) fn draw(f: &mut Formatter<'_>, points: &[Point]) -> fmt::Result {
    let Some(last) = points.last() else { return Ok(()) };
    let peak =
        points.iter().map(|it| it.held.max(it.resident.unwrap_or(0))).fold(1 << 10, usize::max);
    // A limit far above the use would flatten everything else.
    let near = |limit: &usize| limit / 16 <= peak;
    let highest = points.iter().filter_map(|point| point.limit).filter(near).fold(peak, usize::max);
    let step = (highest / GRID_LINES).next_power_of_two() / 4;
    let step = (highest / GRID_LINES + 1).next_multiple_of(step);
    let top = step.saturating_mul(GRID_LINES) as f64;
    let seconds = last.time.as_secs_f64().max(0.001);
    let x = |point: &Point| LEFT + (WIDTH - LEFT) * point.time.as_secs_f64() / seconds;
    let y = |bytes: usize| BOTTOM - (BOTTOM - TOP) * bytes as f64 / top;

    f.write_str("<h3>Over time <small><i class=used></i>in use<i class=held></i>held")?;
    let readings = || points.iter().filter_map(|point| Some((x(point), y(point.resident?))));
    if readings().next().is_some() {
        f.write_str("<i class=resident></i>resident, the whole process")?;
    }
    write!(f, "<i class=limit></i>limit</small></h3><svg viewBox='0 0 {WIDTH} 198'>")?;
    for line in 0..=GRID_LINES {
        let (bytes, share) = (step.saturating_mul(line), line as f64 / GRID_LINES as f64);
        write!(f, "<path class=grid d='M{LEFT} {:.1}H{WIDTH}'/>", y(bytes))?;
        write!(f, "<text class=end x=68 y={:.1}>{}</text>", y(bytes) + 4.0, Bytes(bytes))?;
        let place = LEFT + (WIDTH - LEFT) * share;
        write!(f, "<text class=end x={place:.0} y=195>{:.2} s</text>", seconds * share)?;
    }
    let areas: [(&str, Figure); 2] = [("held", |it| it.held), ("used", |it| it.in_use)];
    for (class, bytes_of) in areas {
        write!(f, "<path class={class} d='M{LEFT} {BOTTOM}")?;
        points.iter().try_for_each(|it| write!(f, "H{:.1}V{:.1}", x(it), y(bytes_of(it))))?;
        write!(f, "H{WIDTH}V{BOTTOM}Z'/>")?;
    }
    f.write_str("<polyline class=resident points='")?;
    // The first is there twice, so that a single one shows as a dot.
    readings().take(1).chain(readings()).try_for_each(|(x, y)| write!(f, "{x:.1},{y:.1} "))?;
    f.write_str("'/><path class=limit d='")?;
    for run in points.chunk_by(|before, after| before.limit == after.limit) {
        if let Some(limit) = run[0].limit.filter(near) {
            write!(f, "M{:.1} {:.1}H{:.1}", x(&run[0]), y(limit), x(&run[run.len() - 1]))?;
        }
    }
    f.write_str("'/></svg>\n")
}
