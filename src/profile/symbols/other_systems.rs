//! Looking up addresses through the crate `backtrace`, which parses whole files.

use super::Image;
use super::found::{Found, Place, Record, Text};
use std::ptr;

/// It does not say which images are loaded.
pub(super) fn look_up(calls: &[usize], found: &mut Found) -> Vec<Image> {
    for (index, call) in (0..).zip(calls) {
        // It wants the return address, and steps back into the call by itself.
        backtrace::resolve(ptr::without_provenance_mut(call + 1), |symbol| {
            let Some(name) = symbol.name() else { return };
            let function = found.function(name.as_bytes());
            let file = symbol.filename().map(|file| file.to_string_lossy().replace('\\', "/"));
            let file = file.map_or(Text::default(), |file| found.text(&file));
            let place = Place { file, line: symbol.lineno().unwrap_or(0) };
            found.records.push(Record { index, function, place });
        });
    }
    backtrace::clear_symbol_cache();
    Vec::new()
}
