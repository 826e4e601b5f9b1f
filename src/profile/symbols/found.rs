//! What a look-up has found, with each text kept once.

use crate::profile::name;
use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

/// A longer name loses its generic arguments, which can run to kilobytes.
const LONGEST_WHOLE_NAME: usize = 256;

/// A part of [`Texts`]. The empty one stands for "not known".
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Text {
    start: u32,
    end: u32,
}

#[cfg(target_os = "linux")]
impl Text {
    pub(super) fn is_known(self) -> bool {
        self.start != self.end
    }
}

#[derive(Clone, Default)]
pub(super) struct Texts(String);

impl Texts {
    pub(super) fn get(&self, text: Text) -> &str {
        &self.0[text.start as usize..text.end as usize]
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Place {
    pub(super) file: Text,
    /// Zero if it is not known.
    pub(super) line: u32,
}

/// One function that was running at an address.
#[derive(Clone, Copy)]
pub(super) struct Record {
    /// Which of the addresses that were asked for.
    pub(super) index: u32,
    pub(super) function: Text,
    pub(super) place: Place,
}

#[derive(Default)]
pub(super) struct Found {
    pub(super) texts: Texts,
    by_hash: HashMap<u64, Text>,
    /// In order of address, and for each, innermost first.
    pub(super) records: Vec<Record>,
}

impl Found {
    pub(super) fn text(&mut self, text: &str) -> Text {
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(text);
        if let Some(&known) = self.by_hash.get(&hash).filter(|&&it| self.texts.get(it) == text) {
            return known;
        }
        let start = self.texts.0.len() as u32;
        self.texts.0.push_str(text);
        let added = Text { start, end: self.texts.0.len() as u32 };
        self.by_hash.insert(hash, added);
        added
    }

    /// Demangles a symbol of Rust or C++.
    pub(super) fn function(&mut self, symbol: &[u8]) -> Text {
        let whole = format!("{:#}", backtrace::SymbolName::new(symbol));
        match whole.len() > LONGEST_WHOLE_NAME {
            true => self.text(&name::without_generics(&whole)),
            false => self.text(&whole),
        }
    }
}
