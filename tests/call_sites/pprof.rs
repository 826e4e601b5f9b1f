//! The pprof agrees with `profile.proto`.

use crate::work::{BUDGET, MIB, SNAPSHOT};
use crate::{Has, has};
use std::io::Read;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// A protocol buffer as its fields: the tag, the number or length, and the bytes.
#[derive(Clone)]
struct Message<'a>(Vec<(u64, u64, &'a [u8])>);

fn varint(bytes: &mut &[u8]) -> u64 {
    prost::encoding::decode_varint(bytes).unwrap()
}

impl<'a> Message<'a> {
    fn parse(mut bytes: &'a [u8]) -> Self {
        let mut fields = Vec::new();
        while !bytes.is_empty() {
            let (key, number) = (varint(&mut bytes), varint(&mut bytes));
            let len = if key & 7 == 2 { number as usize } else { 0 };
            fields.push((key >> 3, number, bytes.split_off(..len).unwrap()));
        }
        Self(fields)
    }

    fn number(&self, tag: u64) -> u64 {
        self.0.iter().rfind(|field| field.0 == tag).map_or(0, |field| field.1)
    }

    fn bytes(&self, tag: u64) -> impl Iterator<Item = &'a [u8]> {
        self.0.iter().filter(move |field| field.0 == tag).map(|field| field.2)
    }

    fn all(&self, tag: u64) -> Vec<Self> {
        self.bytes(tag).map(Self::parse).collect()
    }

    fn with_id(&self, tag: u64, id: u64) -> Self {
        self.bytes(tag).map(Self::parse).find(|message| message.number(1) == id).unwrap()
    }

    fn packed(&self, tag: u64) -> Vec<u64> {
        let mut bytes = self.bytes(tag).next().unwrap();
        std::iter::from_fn(|| (!bytes.is_empty()).then(|| varint(&mut bytes))).collect()
    }

    fn text(&self, index: u64) -> &'a str {
        str::from_utf8(self.bytes(STRINGS).nth(index as usize).unwrap()).unwrap()
    }

    fn sample_with(&self, mebibytes: usize) -> Self {
        let mut samples = self.all(SAMPLES).into_iter();
        samples.find(|sample| sample.packed(2)[3] as usize == mebibytes * MIB).unwrap()
    }
}

const SAMPLES: u64 = 2;
#[cfg(target_os = "linux")]
const MAPPINGS: u64 = 3;
const LOCATIONS: u64 = 4;
const FUNCTIONS: u64 = 5;
const STRINGS: u64 = 6;

fn unzipped() -> Vec<u8> {
    let (mut zipped, mut bytes) = (Vec::new(), Vec::new());
    SNAPSHOT.write_pprof(&mut zipped).unwrap();
    // For the check with the real tool.
    if let Some(path) = std::env::var_os("CALL_SITES_PPROF") {
        std::fs::write(path, &zipped).unwrap();
    }
    flate2::read::GzDecoder::new(&zipped[..]).read_to_end(&mut bytes).unwrap();
    bytes
}

#[test]
fn it_has_its_time_and_a_sample_has_its_budget() {
    let bytes = unzipped();
    let profile = Message::parse(&bytes);
    let time = UNIX_EPOCH + Duration::from_nanos(profile.number(9));
    assert!(SystemTime::now().duration_since(time).unwrap() < Duration::from_secs(600));
    let label = profile.sample_with(7).all(3).remove(0);
    assert_eq!(
        [0, label.number(1), label.number(2)].map(|it| profile.text(it)),
        ["", "budget", BUDGET]
    );
    assert!(profile.sample_with(3).all(3).is_empty());
}

#[test]
fn inlined_frames_are_lines_of_one_location() {
    let bytes = unzipped();
    let profile = Message::parse(&bytes);
    let innermost = profile.with_id(LOCATIONS, profile.sample_with(5).packed(1)[0]);
    let name = |line: &Message| profile.text(profile.with_id(FUNCTIONS, line.number(1)).number(2));
    let names: Vec<_> = innermost.all(4).iter().map(name).collect();
    match has() {
        Has::Addresses => assert_eq!(names.len(), 0),
        Has::Functions => assert_eq!(names.len(), 1),
        Has::Lines => assert!(names.len() >= 2 && names[0].contains("inlined"), "{names:?}"),
    }
}

#[test]
#[cfg(target_os = "linux")]
fn each_address_is_in_its_mapping_whose_flags_hold() {
    let bytes = unzipped();
    let profile = Message::parse(&bytes);
    let program = profile.all(MAPPINGS).remove(0);
    assert_eq!(profile.text(program.number(5)), std::env::current_exe().unwrap().as_os_str());
    assert_eq!(program.number(7) == 1, has() >= Has::Functions);
    assert!(profile.text(program.number(6)).len() >= 16 || cfg!(not(target_env = "gnu")));
    for location in profile.all(LOCATIONS) {
        let (mapping, lines) = (profile.with_id(MAPPINGS, location.number(2)), location.all(4));
        assert!((mapping.number(2)..mapping.number(3)).contains(&location.number(3)));
        let has_file = |line: &Message| profile.with_id(FUNCTIONS, line.number(1)).number(4) != 0;
        let has_files = lines.iter().all(has_file);
        let holds = [true, has_files, lines.iter().all(|line| line.number(2) != 0), has_files];
        for (tag, holds) in (7..).zip(holds) {
            assert!(mapping.number(tag) == 0 || holds && !lines.is_empty(), "flag {tag}");
        }
    }
}
