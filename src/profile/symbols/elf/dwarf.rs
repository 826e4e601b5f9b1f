//! One pass over debug information, for the lines and the inlined calls at some addresses.

use super::among;
use super::pages::Part;
use super::split::SplitFiles;
use crate::profile::symbols::found::{Found, Place, Record, Text};
use gimli::{
    AttributeValue, DebugInfoOffset, DebuggingInformationEntry, Dwarf, RangeIter, Reader, Result,
    Unit, UnitRef,
};
use std::collections::BTreeMap;
use std::path::PathBuf;

/// From a function's code to its abstract form, and from there to its declaration.
const MOST_REFERENCES: usize = 4;

/// A function that covers one of the addresses.
struct Call {
    index: usize,
    /// The entry that leads to its name, until that has been read.
    entry: Option<DebugInfoOffset>,
    function: Text,
    /// Where it was inlined.
    from: Place,
}

#[derive(Clone, Copy, Default)]
struct Address {
    place: Option<Place>,
    /// The number of the first function found there. Identical ones can share their code.
    owner: Option<usize>,
}

struct Search<'a> {
    wanted: &'a [u64],
    addresses: Vec<Address>,
    /// For each address, outermost first.
    calls: Vec<Call>,
    functions_seen: usize,
    /// Those of the unit that is being read, by number.
    files: BTreeMap<u64, Text>,
    found: &'a mut Found,
}

/// Records in order of address, and for each, innermost first. Their indices are into `wanted`,
/// which is sorted. A unit that cannot be read is skipped.
pub(super) fn records<'a>(
    dwarf: &'a Dwarf<Part<'a>>,
    split_files: &SplitFiles,
    wanted: &[u64],
    found: &mut Found,
) -> Vec<Record> {
    let (addresses, files) = (vec![Address::default(); wanted.len()], BTreeMap::new());
    let mut search =
        Search { wanted, addresses, calls: Vec::new(), functions_seen: 0, files, found };
    let mut units = Units { dwarf, starts: Vec::new(), latest: None };
    let mut headers = dwarf.units();
    while let Ok(Some(header)) = headers.next() {
        units.starts.extend(header.debug_info_offset());
        let read = |unit: Unit<_>| search.read_unit(unit.unit_ref(dwarf), split_files);
        let _ = dwarf.unit(header).and_then(read);
    }
    // Names are read last, since they can be in other units.
    search.name_calls(0, units);
    search.into_records()
}

impl Search<'_> {
    fn read_unit(&mut self, unit: UnitRef<'_, Part<'_>>, split_files: &SplitFiles) -> Result<()> {
        if self.covered_by(unit.unit_ranges()?)?.is_empty() {
            return Ok(());
        }
        self.files.clear();
        if unit.dwo_id.is_none() {
            self.read_lines(unit)?;
            return self.read_functions(unit, unit);
        }
        // Without the other half, a line could be that of any function that was inlined there.
        let read = split_files.with_other_half(unit, |half| {
            self.read_lines(unit)?;
            let (first, starts) = (self.calls.len(), Vec::from_iter(half.debug_info_offset()));
            let result = self.read_functions(half, unit);
            self.name_calls(first, Units { dwarf: half.dwarf, starts, latest: None });
            result
        });
        read.unwrap_or(Ok(()))
    }

    /// Reads the names of the calls from `first` on, in the file's order.
    fn name_calls(&mut self, first: usize, mut units: Units<'_>) {
        let calls = &mut self.calls[first..];
        let mut entries: Vec<_> = calls.iter().filter_map(|call| call.entry).collect();
        entries.sort_unstable();
        entries.dedup();
        let name = |&entry| self.found.function(&units.symbol_of(entry).unwrap_or_default());
        let names: Vec<_> = entries.iter().map(name).collect();
        for call in calls {
            if let Some(entry) = call.entry.take() {
                call.function = names[entries.partition_point(|&it| it < entry)];
            }
        }
    }

    fn covered_by(&self, mut ranges: RangeIter<Part<'_>>) -> Result<Vec<usize>> {
        let mut indices = Vec::new();
        while let Some(range) = ranges.next()? {
            // Code that the linker has dropped is left at zero.
            if range.begin != 0 {
                indices.extend(among(self.wanted, &(range.begin..range.end)));
            }
        }
        Ok(indices)
    }

    fn read_lines(&mut self, unit: UnitRef<'_, Part<'_>>) -> Result<()> {
        let Some(mut rows) = unit.line_program.clone().map(|it| it.rows()) else { return Ok(()) };
        let (mut previous, mut is_dropped) = (None::<gimli::LineRow>, false);
        while let Some((_, &row)) = rows.next_row()? {
            match previous {
                None => is_dropped = row.address() == 0,
                Some(_) if is_dropped => {}
                Some(before) => {
                    for index in among(self.wanted, &(before.address()..row.address())) {
                        let line = before.line().map_or(0, |line| line.get() as u32);
                        let place = Place { file: self.file(unit, before.file_index()), line };
                        self.addresses[index].place.get_or_insert(place);
                    }
                }
            }
            previous = (!row.end_sequence()).then_some(row);
        }
        Ok(())
    }

    /// `with_files` is the same unit, or the half of it that is in the program's file.
    fn read_functions(
        &mut self,
        unit: UnitRef<'_, Part<'_>>,
        with_files: UnitRef<'_, Part<'_>>,
    ) -> Result<()> {
        let (mut entries, mut entry) = (unit.entries_raw(None)?, DebuggingInformationEntry::null());
        // The function that is being read and its depth, if it covers an address.
        let mut within: Option<(usize, isize)> = None;
        while !entries.is_empty() {
            let (depth, mut at_entry) = (entries.next_depth(), entries.clone());
            let Some(kind) = entries.read_abbreviation()? else { continue };
            entries.skip_attributes(kind.attributes())?;
            within = within.filter(|&(_, its_depth)| depth > its_depth);
            let has_code = || {
                let mut names = kind.attributes().iter().map(|it| it.name());
                names.any(|name| name == gimli::DW_AT_low_pc || name == gimli::DW_AT_ranges)
            };
            let is_outermost = kind.tag() == gimli::DW_TAG_subprogram && has_code();
            if !(is_outermost || kind.tag() == gimli::DW_TAG_inlined_subroutine && within.is_some())
            {
                continue;
            }
            at_entry.read_entry(&mut entry)?;
            let covered = self.covered_by(unit.die_ranges(&entry)?)?;
            let Some(offset) = entry.offset().to_debug_info_offset(&unit) else { continue };
            self.functions_seen += 1;
            for index in covered {
                if is_outermost {
                    self.addresses[index].owner.get_or_insert(self.functions_seen);
                    within = Some((self.functions_seen, depth));
                }
                if self.addresses[index].owner == within.map(|(owner, _)| owner) {
                    let number = |name| entry.attr(name).and_then(|it| it.udata_value());
                    let file = number(gimli::DW_AT_call_file).map(|it| self.file(with_files, it));
                    let line = number(gimli::DW_AT_call_line).unwrap_or(0) as u32;
                    let from = Place { file: file.unwrap_or_default(), line };
                    let entry = referred_to(&entry, &unit).or(Some(offset));
                    self.calls.push(Call { index, entry, function: Text::default(), from });
                }
            }
        }
        Ok(())
    }

    fn file(&mut self, unit: UnitRef<'_, Part<'_>>, number: u64) -> Text {
        let path = || {
            let header = unit.line_program.as_ref()?.header();
            let file = header.file(number)?;
            // Folder zero is that of the compilation.
            let folder = file.directory(header).filter(|_| file.directory_index() != 0);
            let parts = folder.into_iter().chain([file.path_name()]);
            let parts = unit.comp_dir.into_iter().chain(parts.flat_map(|it| unit.attr_string(it)));
            parts
                .map(|it| Some(it.to_string_lossy().ok()?.into_owned()))
                .collect::<Option<PathBuf>>()
        };
        let add = || self.found.text(&path().unwrap_or_default().to_string_lossy());
        *self.files.entry(number).or_insert_with(add)
    }

    fn into_records(mut self) -> Vec<Record> {
        self.calls.sort_by_key(|call| call.index);
        let mut calls = self.calls.chunk_by(|one, other| one.index == other.index).peekable();
        let mut records = Vec::new();
        for (at, address) in self.addresses.iter().enumerate() {
            let (index, mut place) = (at as u32, address.place.unwrap_or_default());
            let Some(calls) = calls.next_if(|calls| calls[0].index == at) else {
                // With line tables only, a function with nothing inlined in it has no entry.
                records.push(Record { index, function: Text::default(), place });
                continue;
            };
            for call in calls.iter().rev() {
                records.push(Record { index, function: call.function, place });
                place = call.from;
            }
        }
        records
    }
}

/// The entry that has what this one leaves out.
fn referred_to(
    entry: &DebuggingInformationEntry<Part<'_>>,
    unit: &Unit<Part<'_>>,
) -> Option<DebugInfoOffset> {
    let names = [gimli::DW_AT_abstract_origin, gimli::DW_AT_specification];
    match names.into_iter().find_map(|name| entry.attr_value(name))? {
        AttributeValue::UnitRef(offset) => offset.to_debug_info_offset(unit),
        AttributeValue::DebugInfoRef(offset) => Some(offset),
        _ => None,
    }
}

/// Reads entries anywhere, with one unit parsed at a time.
struct Units<'a> {
    dwarf: &'a Dwarf<Part<'a>>,
    starts: Vec<DebugInfoOffset>,
    latest: Option<Unit<Part<'a>>>,
}

impl Units<'_> {
    /// The mangled name if there is one, and else the short one.
    fn symbol_of(&mut self, offset: DebugInfoOffset) -> Option<Vec<u8>> {
        let (mut next, mut name) = (Some(offset), None);
        for _ in 0..MOST_REFERENCES {
            let Some(offset) = next else { break };
            let start = *self.starts[..self.starts.partition_point(|&it| it <= offset)].last()?;
            if self.latest.as_ref().is_none_or(|unit| unit.debug_info_offset() != Some(start)) {
                self.latest = self.dwarf.unit_header(start).and_then(|it| self.dwarf.unit(it)).ok();
            }
            let unit = self.latest.as_ref()?;
            let entry = unit.entry(offset.to_unit_offset(unit)?).ok()?;
            let text = |name| self.dwarf.attr_string(unit, entry.attr_value(name)?).ok();
            let mangled = text(gimli::DW_AT_linkage_name);
            name = mangled.or(name).or_else(|| text(gimli::DW_AT_name));
            next = referred_to(&entry, unit).filter(|_| mangled.is_none());
        }
        Some(name?.to_slice().ok()?.into_owned())
    }
}
