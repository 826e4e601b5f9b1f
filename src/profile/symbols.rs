//! From return addresses to functions and lines.

use std::collections::BTreeMap;
use std::ptr;

/// Between the program and the allocator, these say only that a collection grew.
const STANDARD_CRATES: [&str; 4] = ["alloc::", "core::", "std::", "hashbrown::"];

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Frame {
    pub(super) function: String,
    pub(super) file: Option<String>,
    pub(super) line: Option<u32>,
}

impl Frame {
    fn named(function: String) -> Self {
        Self { function, file: None, line: None }
    }

    fn is_allocators(&self) -> bool {
        let name = self.function.trim_start_matches("__rustc::");
        let prefixes = [
            "millpond::host::",
            "<millpond::host::",
            "millpond::global::",
            "<millpond::global::",
            "__rust_alloc",
            "__rust_realloc",
        ];
        prefixes.iter().any(|prefix| name.starts_with(prefix))
    }

    fn is_standard(&self) -> bool {
        // Inlined functions may have only a short name, and then the file tells.
        let in_library =
            |file: &str| file.starts_with("/rustc/") || file.starts_with("/rust/deps/");
        let name = self.function.trim_start_matches(['<', '&']).trim_start_matches("mut ");
        // `<u8 as Trait>::method` is in the crate of the trait.
        let path = name.split_once(" as ").filter(|(kind, _)| !kind.contains("::"));
        let path = path.map_or(name, |(_, path)| path);
        self.file.as_deref().is_some_and(in_library)
            || STANDARD_CRATES.iter().any(|prefix| path.starts_with(prefix))
    }
}

#[derive(Clone)]
pub(super) struct Symbols {
    /// Several frames where calls were inlined, innermost first.
    by_address: BTreeMap<usize, Vec<Frame>>,
    unrecorded: Frame,
}

impl Symbols {
    pub(super) fn of(addresses: impl Iterator<Item = usize>) -> Self {
        let mut by_address = BTreeMap::new();
        for address in addresses {
            by_address.entry(address).or_insert_with(|| look_up(address));
        }
        // It has the program's parsed debug information, which is large.
        backtrace::clear_symbol_cache();
        Self { by_address, unrecorded: Frame::named("(stack not recorded)".into()) }
    }

    /// The frames from the innermost of the program's own outwards. There is at least one.
    pub(super) fn frames(&self, addresses: &[usize]) -> Vec<&Frame> {
        let mut frames: Vec<_> = addresses.iter().flat_map(|it| &self.by_address[it]).collect();
        frames
            .drain(..frames.iter().rposition(|frame| frame.is_allocators()).map_or(0, |at| at + 1));
        // A stack that is all std's, down to the C library, is kept whole.
        let first_own = frames.iter().position(|frame| !frame.is_standard());
        let is_rust = |&at: &usize| frames[at].function.contains("::") || frames[at].file.is_some();
        frames.drain(..first_own.filter(is_rust).unwrap_or(0));
        if frames.is_empty() { vec![&self.unrecorded] } else { frames }
    }
}

fn look_up(address: usize) -> Vec<Frame> {
    let mut frames = Vec::new();
    // It steps back from a return address into the call by itself.
    backtrace::resolve(ptr::without_provenance_mut(address), |symbol| {
        frames.extend(symbol.name().map(|name| Frame {
            function: format!("{name:#}"),
            file: symbol.filename().map(|file| file.display().to_string()),
            line: symbol.lineno(),
        }));
    });
    if frames.is_empty() { vec![Frame::named(format!("{address:#x}"))] } else { frames }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_is_standard_by_its_type_or_else_its_trait() {
        for (name, is_standard) in [
            ("alloc::raw_vec::finish_grow", true),
            ("<alloc::string::String as core::clone::Clone>::clone", true),
            ("<u8 as alloc::vec::spec_from_elem::SpecFromElem>::from_elem", true),
            ("<&mut std::fs::File as std::io::Read>::read_to_end", true),
            ("<shop::Cart as core::clone::Clone>::clone", false),
            ("<T as shop::Priced>::price", false),
            ("allocator_lab::main", false),
        ] {
            assert_eq!(Frame::named(name.into()).is_standard(), is_standard, "{name}");
        }
    }
}
