//! Looking up addresses in ELF files, in memory that does not grow with the files.
//!
//! Other readers index a whole file to answer any question. Here all the addresses are known first,
//! so one pass over the symbols and one over the debug information find them all.

mod dwarf;
mod file;
mod loaded;
mod pages;
mod split;

use super::Image;
use super::found::{Found, Record, Text};
use crate::host;
use file::Elf;
use gimli::{Dwarf, Reader, SectionId};
use split::SplitFiles;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const DEBUG_FOLDER: &str = "/usr/lib/debug";
const SECTIONS_READ: [SectionId; 9] = [
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugInfo,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];

/// Which of the sorted `addresses` are in `range`.
fn among<T: Ord>(addresses: &[T], range: &Range<T>) -> Range<usize> {
    let start = addresses.partition_point(|it| *it < range.start);
    start..start + addresses[start..].iter().take_while(|&it| *it < range.end).count()
}

/// `calls` are sorted.
pub(super) fn look_up(calls: &[usize], found: &mut Found) -> Vec<Image> {
    let images = loaded::images();
    for (number, image) in images.iter().enumerate() {
        let (Some(first), Some(last)) = (image.mappings.first(), image.mappings.last()) else {
            continue;
        };
        let inside = among(calls, &(first.addresses.start..last.addresses.end));
        let in_file = |call: &usize| call.wrapping_sub(image.bias) as u64;
        let wanted: Vec<_> = calls[inside.clone()].iter().map(in_file).collect();
        if let Some(file) = (!wanted.is_empty()).then(|| open(image, number == 0)).flatten() {
            // Compressed debug information has to be inflated whole. The C library's is the usual
            // case, and its lines are of little use.
            let room = if number == 0 { room_under_limit() } else { 0 };
            let inlined = debug_records(&file, &image.path, &wanted, room, found);
            add_records(&file, &wanted, inside.start as u32, inlined.unwrap_or_default(), found);
        }
    }
    found.records.sort_by_key(|record| record.index);
    images
}

fn room_under_limit() -> u64 {
    let stats = host::stats();
    let taken = stats.bytes_held + host::limit::crowding();
    stats.bytes_limit.map_or(u64::MAX, |limit| limit.saturating_sub(taken) as u64)
}

/// The image's file, or the one that its debug information was moved to.
fn open(image: &Image, is_program: bool) -> Option<Elf> {
    let open = |path: &Path| Elf::open(path, image.build_id.as_deref());
    // That link holds even once the program's file has been deleted or replaced.
    let own = open(if is_program { Path::new("/proc/self/exe") } else { &image.path });
    if own.as_ref().is_some_and(|own| !own.section(".debug_info").is_empty()) {
        return own;
    }
    let mut places = Vec::<PathBuf>::new();
    if let Some((first, rest)) = image.build_id_text().split_at_checked(2) {
        places.push(format!("{DEBUG_FOLDER}/.build-id/{first}/{rest}.debug").into());
    }
    let link = own.as_ref().and_then(|own| own.section(".gnu_debuglink").text_at(0));
    if let (Some(link), Some(folder)) = (link, image.path.parent()) {
        let mirror = Path::new(DEBUG_FOLDER).join(folder.strip_prefix("/").unwrap_or(folder));
        let folders = [folder.into(), folder.join(".debug"), mirror];
        places.extend(folders.map(|folder| folder.join(OsStr::from_bytes(&link))));
    }
    places.iter().find_map(|path| open(path)).or(own)
}

/// Joins the symbols with what the debug information says. `wanted[0]` has the index `first`.
fn add_records(
    file: &Elf,
    wanted: &[u64],
    first: u32,
    mut inlined: Vec<Record>,
    found: &mut Found,
) {
    let symbols = symbols_at(file, wanted, found);
    inlined.iter_mut().for_each(|record| record.index += first);
    let mut inlined = inlined.chunk_by_mut(|one, other| one.index == other.index).peekable();
    for (index, symbol) in (first..).zip(symbols) {
        let mut alone = [Record { index, function: symbol, place: Default::default() }];
        let records = inlined.next_if(|records| records[0].index == index).unwrap_or(&mut alone);
        // With line tables only, the debug information has just the last word of a name.
        if let Some(outermost) = records.last_mut().filter(|_| symbol.is_known()) {
            outermost.function = symbol;
        }
        found.records.extend(records.iter().filter(|record| record.function.is_known()));
    }
}

fn symbols_at(file: &Elf, wanted: &[u64], found: &mut Found) -> Vec<Text> {
    let mut symbols = vec![Text::default(); wanted.len()];
    file.for_each_function(|addresses, read_name| {
        let inside = &mut symbols[among(wanted, &addresses)];
        let Some(name) = (!inside.is_empty()).then(read_name).flatten() else { return };
        let name = found.function(name.split(|&byte| byte == b'@').next().unwrap_or(&name));
        // Of a function's aliases, the shortest is the one that people call.
        let len = |text| found.texts.get(text).len();
        for symbol in inside.iter_mut().filter(|it| !it.is_known() || len(name) < len(**it)) {
            *symbol = name;
        }
    });
    symbols
}

/// `room` bounds what may be inflated.
fn debug_records(
    file: &Elf,
    image: &Path,
    wanted: &[u64],
    room: u64,
    found: &mut Found,
) -> Option<Vec<Record>> {
    let compressed = SECTIONS_READ.iter().filter_map(|&id| Some((id, file.compressed(id.name())?)));
    if compressed.clone().fold(0, |sum, (_, it)| it.size.saturating_add(sum)) > room {
        return None;
    }
    let inflated: Vec<_> =
        compressed.map(|(id, it)| Some((id, it.inflate()?))).collect::<Option<_>>()?;
    let section = |id: SectionId| match inflated.iter().find(|(other, _)| *other == id) {
        Some((_, pages)) => Ok::<_, ()>(pages.whole()),
        None => Ok(file.section(id.name())),
    };
    Some(dwarf::records(&Dwarf::load(section).ok()?, &SplitFiles::beside(image), wanted, found))
}
