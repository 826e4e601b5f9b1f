//! From return addresses to functions and lines.

#[cfg(all(target_os = "linux", not(miri)))]
#[path = "elf/mod.rs"]
mod finder;
#[cfg(not(all(target_os = "linux", not(miri))))]
#[path = "other_systems.rs"]
mod finder;
mod found;
mod origin;

pub(super) use origin::Origin;

use super::name;
use found::{Found, Record, Texts};
use origin::Program;
use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ops::Range;
use std::path::PathBuf;

/// A loaded program or library.
#[derive(Clone, Default)]
pub(super) struct Image {
    pub(super) path: PathBuf,
    build_id: Option<Vec<u8>>,
    /// What the loader added to the addresses in the file.
    bias: usize,
    /// Those with code, in order of address.
    pub(super) mappings: Vec<Mapping>,
}

#[derive(Clone)]
pub(super) struct Mapping {
    pub(super) addresses: Range<usize>,
    /// Where in the file they start.
    pub(super) offset: usize,
}

impl Image {
    /// Empty if it has none.
    pub(super) fn build_id_text(&self) -> String {
        self.build_id.iter().flatten().map(|byte| format!("{byte:02x}")).collect()
    }

    fn file_name(&self) -> Cow<'_, str> {
        self.path.file_name().unwrap_or_default().to_string_lossy()
    }
}

/// One function of a stack. Those that were inlined in each other have the same address.
#[derive(Clone, Copy)]
pub(super) struct Frame<'a> {
    /// In the call instruction.
    pub(super) address: usize,
    /// `false` if it was inlined in the next frame.
    pub(super) ends_location: bool,
    pub(super) function: Option<&'a str>,
    pub(super) file: Option<&'a str>,
    pub(super) line: Option<u32>,
    pub(super) origin: Origin,
}

impl Frame<'_> {
    /// The crate that it is from, if anything says so.
    pub(super) fn crate_name(&self) -> Option<String> {
        (self.file.and_then(origin::package_of)).or_else(|| origin::crate_of(self.function?))
    }
}

#[derive(Clone)]
pub(super) struct Symbols {
    /// The byte before each return address, sorted.
    calls: Vec<usize>,
    /// In order of address, and for each, innermost first. Each address has at least one.
    records: Vec<(Record, Origin)>,
    texts: Texts,
    /// The program comes first. Empty where the system does not say.
    pub(super) images: Vec<Image>,
}

fn image_at(images: &[Image], address: usize) -> Option<&Image> {
    images.iter().find(|image| image.mappings.iter().any(|it| it.addresses.contains(&address)))
}

impl Symbols {
    pub(super) fn of(return_addresses: impl Iterator<Item = usize>) -> Self {
        // Collecting would first copy every repeat.
        let mut calls = BTreeSet::new();
        calls.extend(return_addresses.map(|address| address - 1));
        let (calls, mut found) = (Vec::from_iter(calls), Found::default());
        let images = finder::look_up(&calls, &mut found);
        let Found { texts, records: named, .. } = found;

        let path = std::env::current_exe().unwrap_or_default();
        let mut program = Program::named(&path.file_stem().unwrap_or_default().to_string_lossy());
        named
            .iter()
            .for_each(|it| program.learn_from(texts.get(it.function), texts.get(it.place.file)));

        let mut named = named.chunk_by(|one, other| one.index == other.index).peekable();
        let mut records = Vec::new();
        for (index, &call) in (0..).zip(&calls) {
            let library = image_at(images.get(1..).unwrap_or(&[]), call).map(Image::file_name);
            let unnamed =
                [Record { index, function: Default::default(), place: Default::default() }];
            for &record in named.next_if(|it| it[0].index == index).unwrap_or(&unnamed) {
                let (function, file) = (texts.get(record.function), texts.get(record.place.file));
                records.push((
                    record,
                    program.origin_of(function, file, library.as_deref().unwrap_or("")),
                ));
            }
        }
        Self { calls, records, texts, images }
    }

    fn frames_at(&self, call: usize) -> impl Iterator<Item = Frame<'_>> {
        let index = self.calls.partition_point(|&it| it < call) as u32;
        let records = &self.records[self.records.partition_point(|it| it.0.index < index)..];
        let count = records.iter().take_while(|it| it.0.index == index).count();
        let known = |text| Some(self.texts.get(text)).filter(|text| !text.is_empty());
        records[..count].iter().zip(1..).map(move |(&(record, origin), number)| Frame {
            address: call,
            ends_location: number == count,
            function: known(record.function),
            file: known(record.place.file),
            line: Some(record.place.line).filter(|&line| line != 0),
            origin,
        })
    }

    /// The frames from the call site outwards: the innermost that is neither the allocator's nor the
    /// standard library's, where there is one. Empty for a stack that was not recorded.
    pub(super) fn frames(&self, return_addresses: &[usize]) -> Vec<Frame<'_>> {
        let mut frames: Vec<_> =
            return_addresses.iter().flat_map(|address| self.frames_at(address - 1)).collect();
        for at in 1..frames.len() {
            // The compiler's `main`, which only starts the standard library.
            let starts_rust =
                || frames[at - 1].function.is_some_and(|it| it.contains("lang_start"));
            if frames[at].function == Some("main") && frames[at].file.is_none() && starts_rust() {
                frames[at].origin = Origin::Standard;
            }
        }
        frames.drain(..frames.iter().position(|it| it.origin == Origin::Entry).unwrap_or(0));
        // Only the innermost run goes. Further out, the program can be called by the allocator's
        // crate, as in a budget or a listener.
        let run = frames.iter().take_while(|frame| frame.origin <= Origin::Standard).count();
        let past_allocator = || {
            let is_inside = |frame: &Frame<'_>| frame.origin <= Origin::Allocator;
            frames.iter().rposition(is_inside).map_or(0, |at| at + 1).min(run.saturating_sub(1))
        };
        frames.drain(..if run < frames.len() { run } else { past_allocator() });
        frames
    }

    /// Addresses as `file+0x1234 0x5678`, with the numbers that `addr2line` takes for that file.
    pub(super) fn addresses_text(&self, addresses: impl IntoIterator<Item = usize>) -> String {
        let mut previous = None;
        let words = addresses.into_iter().map(|address| {
            let Some(image) = image_at(&self.images, address) else {
                return format!("{address:#x}");
            };
            let in_file = address.wrapping_sub(image.bias);
            match previous.replace(image.bias) == Some(image.bias) {
                true => format!("{in_file:#x}"),
                false => format!("{}+{in_file:#x}", image.file_name()),
            }
        });
        words.collect::<Vec<_>>().join(" ")
    }

    /// A name that stands alone. A short one, such as `new`, gets its place.
    pub(super) fn label<'a>(&self, frame: &Frame<'a>) -> Cow<'a, str> {
        let Some(function) = frame.function else {
            return self.addresses_text([frame.address]).into();
        };
        let is_short = |file: &&str| file.ends_with(".rs") && name::crates_of(function).is_empty();
        let Some(file) = frame.file.filter(is_short) else { return function.into() };
        format!("{function} ({}:{})", name::short_path(file), frame.line.unwrap_or(0)).into()
    }
}
