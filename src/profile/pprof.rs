//! The pprof format: the part of its protocol buffer that a heap profile needs, gzipped.

use super::Snapshot;
use super::symbols::Frame;
use flate2::Compression;
use flate2::write::GzEncoder;
use prost::Message;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::{SystemTime, UNIX_EPOCH};

const SAMPLE_TYPES: [(&str, &str); 4] = [
    ("alloc_objects", "count"),
    ("alloc_space", "bytes"),
    ("inuse_objects", "count"),
    ("inuse_space", "bytes"),
];

// Text is an index into `strings`, and ids count from 1.
#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Sample>,
    #[prost(message, repeated, tag = "3")]
    mappings: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(int64, tag = "9")]
    time_nanos: i64,
    #[prost(message, optional, tag = "11")]
    period_type: Option<ValueType>,
    #[prost(int64, tag = "12")]
    period: i64,
    #[prost(int64, repeated, tag = "13")]
    comments: Vec<i64>,
    #[prost(int64, tag = "14")]
    default_sample_type: i64,
}

#[derive(Message)]
struct ValueType {
    #[prost(int64, tag = "1")]
    kind: i64,
    #[prost(int64, tag = "2")]
    unit: i64,
}

#[derive(Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    locations: Vec<u64>,
    #[prost(int64, repeated, tag = "2")]
    values: Vec<i64>,
}

/// One, which tells pprof that it need not look for the program.
#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(int64, tag = "5")]
    file: i64,
    #[prost(bool, tag = "7")]
    has_functions: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(uint64, tag = "2")]
    mapping: u64,
    #[prost(message, repeated, tag = "4")]
    lines: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64, tag = "1")]
    function: u64,
    #[prost(int64, tag = "2")]
    line: i64,
}

#[derive(Message)]
struct Function {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(int64, tag = "2")]
    name: i64,
    #[prost(int64, tag = "4")]
    file: i64,
}

#[derive(Default)]
struct Builder<'a> {
    profile: Profile,
    strings: BTreeMap<String, i64>,
    functions: BTreeMap<(i64, i64), u64>,
    locations: BTreeMap<&'a Frame, u64>,
}

impl<'a> Builder<'a> {
    fn string(&mut self, text: &str) -> i64 {
        *self.strings.entry(text.into()).or_insert_with(|| {
            self.profile.strings.push(text.into());
            self.profile.strings.len() as i64 - 1
        })
    }

    fn value_type(&mut self, (kind, unit): (&str, &str)) -> ValueType {
        ValueType { kind: self.string(kind), unit: self.string(unit) }
    }

    fn location(&mut self, frame: &'a Frame) -> u64 {
        if let Some(&id) = self.locations.get(frame) {
            return id;
        }
        let name = self.string(&frame.function);
        let file = self.string(frame.file.as_deref().unwrap_or(""));
        let function = *self.functions.entry((name, file)).or_insert_with(|| {
            let id = self.profile.functions.len() as u64 + 1;
            self.profile.functions.push(Function { id, name, file });
            id
        });
        let id = self.profile.locations.len() as u64 + 1;
        let lines = vec![Line { function, line: frame.line.unwrap_or(0).into() }];
        self.profile.locations.push(Location { id, mapping: 1, lines });
        self.locations.insert(frame, id);
        id
    }
}

pub(super) fn encode(snapshot: &Snapshot) -> io::Result<Vec<u8>> {
    let mut builder = Builder::default();
    builder.string("");
    for (frames, values) in snapshot.named() {
        let locations = frames.into_iter().map(|frame| builder.location(frame)).collect();
        builder.profile.samples.push(Sample { locations, values: values.into() });
    }
    let program = std::env::current_exe().unwrap_or_default();
    let dropped = Some(snapshot.dropped_samples()).filter(|&count| count != 0);
    let comment = dropped.map(|count| format!("{count} samples were dropped: a table was full"));
    let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let file = builder.string(&program.to_string_lossy());
    let profile = Profile {
        sample_types: SAMPLE_TYPES.map(|names| builder.value_type(names)).into(),
        mappings: vec![Mapping { id: 1, file, has_functions: true }],
        time_nanos: since_epoch.as_nanos() as i64,
        period_type: Some(builder.value_type(("space", "bytes"))),
        period: snapshot.interval.into(),
        comments: comment.iter().map(|text| builder.string(text)).collect(),
        default_sample_type: builder.string("inuse_space"),
        ..builder.profile
    };
    let mut gzip = GzEncoder::new(Vec::new(), Compression::default());
    gzip.write_all(&profile.encode_to_vec())?;
    gzip.finish()
}
