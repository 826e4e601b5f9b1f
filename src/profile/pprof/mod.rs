//! The pprof format, gzipped.
//!
//! Protocol buffers that follow each other merge, so the profile is written piece by piece and is
//! never whole in memory.

mod messages;

use super::stacks::{Key, Values};
use super::symbols::{Frame, Symbols};
use super::{NO_STACK, Snapshot};
use flate2::Compression;
use flate2::write::GzEncoder;
use messages::{Function, Label, Line, Location, Mapping, Profile, Sample, ValueType};
use prost::Message;
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::UNIX_EPOCH;

const SAMPLE_TYPES: [(&str, &str); 4] = [
    ("alloc_objects", "count"),
    ("alloc_space", "bytes"),
    ("inuse_objects", "count"),
    ("inuse_space", "bytes"),
];

/// What pprof cuts off, with all that it calls, once it has named a stripped program. The standard
/// library stays, since it can call the program. `go tool pprof` knows only a name's last word.
const ALLOCATOR_FRAMES: &str = concat!(
    r"<?millpond::global::(shell|fast_path)::.*|(allocate|resize)_through_hooks",
    r"|<?millpond_malloc::.*|(__rustc::)?__rust_(alloc|alloc_zeroed|realloc)|malloc|calloc",
);

struct Writer<'a> {
    symbols: &'a Symbols,
    /// What has yet to be written.
    piece: Profile,
    /// They go last, since their flags depend on every location.
    mappings: Vec<Mapping>,
    strings: BTreeMap<Cow<'a, str>, i64>,
    functions: BTreeMap<(i64, i64), u64>,
    /// By address and number of lines. A call site lacks the allocator's lines that were inlined.
    locations: BTreeMap<(usize, usize), u64>,
}

impl<'a> Writer<'a> {
    fn string(&mut self, text: impl Into<Cow<'a, str>>) -> i64 {
        let next = self.strings.len() as i64;
        *self.strings.entry(text.into()).or_insert_with_key(|text| {
            self.piece.strings.push(text.to_string());
            next
        })
    }

    fn value_type(&mut self, (kind, unit): (&'a str, &'a str)) -> ValueType {
        ValueType { kind: self.string(kind), unit: self.string(unit) }
    }

    fn add_mappings(&mut self) {
        for image in &self.symbols.images {
            let file = self.string(image.path.to_string_lossy());
            let build_id = self.string(image.build_id_text());
            for mapping in &image.mappings {
                self.mappings.push(Mapping {
                    id: self.mappings.len() as u64 + 1,
                    start: mapping.addresses.start as u64,
                    limit: mapping.addresses.end as u64,
                    offset: mapping.offset as u64,
                    file,
                    build_id,
                    has_functions: true,
                    has_files: true,
                    has_lines: true,
                    has_inlined: true,
                });
            }
        }
    }

    fn line(&mut self, label: Cow<'a, str>, file: Option<&'a str>, line: Option<u32>) -> Line {
        let (name, file) = (self.string(label), self.string(file.unwrap_or("")));
        let id = self.functions.len() as u64 + 1;
        let function = *self.functions.entry((name, file)).or_insert_with(|| {
            self.piece.functions.push(Function { id, name, file });
            id
        });
        Line { function, line: line.unwrap_or(0).into() }
    }

    /// `frames` are those of one address, or none for a stack that was not recorded.
    fn location(&mut self, frames: &[Frame<'a>]) -> u64 {
        let (address, id) =
            (frames.first().map_or(0, |it| it.address), self.locations.len() as u64 + 1);
        let known = *self.locations.entry((address, frames.len())).or_insert(id);
        if known != id {
            return known;
        }
        let named = frames.iter().filter(|frame| frame.function.is_some());
        let mut lines: Vec<_> = named
            .map(|frame| self.line(self.symbols.label(frame), frame.file, frame.line))
            .collect();
        if frames.is_empty() {
            lines.push(self.line(NO_STACK.into(), None, None));
        }
        let address = address as u64;
        let mapping = self.mappings.iter_mut().find(|it| (it.start..it.limit).contains(&address));
        let mapping = mapping.map_or(0, |mapping| {
            mapping.has_functions &= frames.iter().all(|frame| frame.function.is_some());
            mapping.has_files &= frames.iter().all(|frame| frame.file.is_some());
            mapping.has_lines &= frames.iter().all(|frame| frame.line.is_some());
            // What says the file is also what says which calls were inlined.
            mapping.has_inlined = mapping.has_files;
            mapping.id
        });
        self.piece.locations.push(Location { id, mapping, address, lines });
        id
    }

    fn add_sample(&mut self, key: &'a Key, values: Values) {
        let frames = self.symbols.frames(&key.addresses);
        let by_address = frames.split_inclusive(|frame| frame.ends_location);
        let mut locations: Vec<_> = by_address.map(|frames| self.location(frames)).collect();
        if frames.is_empty() {
            locations.push(self.location(&[]));
        }
        let label = |name| Label { key: self.string("budget"), text: self.string(name) };
        let labels = key.budget.as_deref().map(label).into_iter().collect();
        self.piece.samples.push(Sample { locations, values: values.into(), labels });
    }

    /// The program's, which has to be the first, and those that have a location.
    fn used_mappings(&mut self) -> Vec<Mapping> {
        let mut mappings = std::mem::take(&mut self.mappings);
        mappings.retain_mut(|it| {
            let inside = (it.start as usize, 0)..(it.limit as usize, 0);
            let is_used = self.locations.range(inside).next().is_some();
            let flags =
                [&mut it.has_functions, &mut it.has_files, &mut it.has_lines, &mut it.has_inlined];
            flags.into_iter().for_each(|flag| *flag &= is_used);
            is_used || it.id == 1
        });
        mappings
    }
}

pub(super) fn encode(snapshot: &Snapshot) -> io::Result<Vec<u8>> {
    let mut gzip = GzEncoder::new(Vec::new(), Compression::default());
    let mut writer = Writer {
        symbols: snapshot.symbols(),
        piece: Profile::default(),
        mappings: Vec::new(),
        strings: BTreeMap::new(),
        functions: BTreeMap::new(),
        locations: BTreeMap::new(),
    };
    writer.string("");
    writer.add_mappings();
    for (key, &values) in &snapshot.stacks.rows {
        writer.add_sample(key, values);
        gzip.write_all(&std::mem::take(&mut writer.piece).encode_to_vec())?;
    }
    let dropped = Some(snapshot.dropped_samples()).filter(|&count| count != 0);
    let comment = dropped.map(|count| format!("{count} samples were dropped: a table was full"));
    let nanos_since =
        |start| snapshot.time.duration_since(start).unwrap_or_default().as_nanos() as i64;
    let mappings = writer.used_mappings();
    let is_stripped = mappings.first().is_some_and(|program| !program.has_functions);
    let last = Profile {
        sample_types: SAMPLE_TYPES.map(|names| writer.value_type(names)).into(),
        mappings,
        drop_frames: if is_stripped { writer.string(ALLOCATOR_FRAMES) } else { 0 },
        time_nanos: nanos_since(UNIX_EPOCH),
        duration_nanos: snapshot.since.map_or(0, nanos_since),
        period_type: Some(writer.value_type(("space", "bytes"))),
        period: snapshot.stacks.interval.into(),
        comments: comment.into_iter().map(|text| writer.string(text)).collect(),
        default_sample_type: writer.string("inuse_space"),
        ..writer.piece
    };
    gzip.write_all(&last.encode_to_vec())?;
    gzip.finish()
}
