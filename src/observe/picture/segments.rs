//! The map of a device's segments, with each block in its holder's colour.

use super::{Text, WIDTH};
use crate::device::Holding;
use crate::device::report::{Segment, Survey};
use crate::stats::Bytes;
use core::cmp::Reverse;
use core::fmt::{self, Formatter};

const SEGMENTS_DRAWN: usize = 64;
const HOLDERS_LISTED: usize = 12;
const ROW: usize = 18;
const LEFT: f64 = 74.0;
/// Blocks that start closer than this to the last one drawn are left out.
const FINEST: f64 = 0.5;

/// The listed holders get hues that are far apart, and the rest grey.
fn colour(holders: &[Holding], holder: &str) -> String {
    let rank = holders.iter().take(HOLDERS_LISTED).position(|it| it.holder == holder);
    rank.map_or("#98a5aa".into(), |rank| format!("hsl({} 55% 52%)", (195 + 137 * rank) % 360))
}

pub(super) fn draw(f: &mut Formatter<'_>, survey: &Survey) -> fmt::Result {
    let holders = survey.holders();
    let mut segments: Vec<_> = survey.segments.iter().collect();
    segments.sort_by_key(|segment| Reverse(segment.span.len()));
    f.write_str("<h3>Segments <small>each to its own scale<i class=free></i>free</small></h3>")?;
    write!(f, "<svg viewBox='0 0 {WIDTH} {}'>", segments.len().min(SEGMENTS_DRAWN) * ROW)?;
    for (row, segment) in segments.iter().take(SEGMENTS_DRAWN).enumerate() {
        draw_segment(f, segment, row * ROW, &holders)?;
    }
    f.write_str("</svg>")?;
    if let Some(rest @ [_, ..]) = segments.get(SEGMENTS_DRAWN..) {
        let bytes = Bytes(rest.iter().map(|segment| segment.span.len()).sum());
        write!(f, "<p>{} smaller segments, of {bytes} in all, are not drawn.</p>", rest.len())?;
    }
    f.write_str("<table>")?;
    for holding in holders.iter().take(HOLDERS_LISTED) {
        write!(f, "<tr><td><i style='background:{}'></i>", colour(&holders, &holding.holder))?;
        write!(f, "<td class=size>{}<td class=size>in {}", Bytes(holding.bytes), holding.buffers)?;
        write!(f, "<td>{}", Text(&holding.holder))?;
    }
    f.write_str("</table>\n")?;
    match holders.len().saturating_sub(HOLDERS_LISTED) {
        0 => Ok(()),
        more => writeln!(f, "<p>{more} smaller holders are not listed.</p>"),
    }
}

fn draw_segment(
    f: &mut Formatter<'_>,
    segment: &Segment,
    top: usize,
    holders: &[Holding],
) -> fmt::Result {
    let (full, size) = (WIDTH - LEFT, segment.span.len());
    write!(f, "<text class=end x=68 y={}>{}</text>", top + 12, Bytes(size))?;
    write!(f, "<rect class=free x={LEFT} y={top} width={full} height=15 />")?;
    let mut last_left = 0.0;
    for block in &segment.blocks {
        let left = LEFT + full * (block.start - segment.span.start) as f64 / size as f64;
        let width = (full * block.size as f64 / size as f64 - FINEST).max(FINEST);
        if left - last_left >= FINEST || width > FINEST {
            let holder = block.holder.to_string();
            write!(
                f,
                "<rect x={left:.1} y={top} width={width:.1} height=15 fill='{}'>",
                colour(holders, &holder)
            )?;
            write!(f, "<title>{}: {}</title></rect>", Text(&holder), Bytes(block.size))?;
            last_left = left;
        }
    }
    Ok(())
}
