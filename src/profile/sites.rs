//! Call sites: the one line that a stack's bytes are put down to.

use super::stacks::{BLOCKS_IN_USE, BYTES_IN_USE};
use super::symbols::{Frame, Origin};
use super::{NO_STACK, Snapshot};
use crate::stats::Bytes;
use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

/// A line of the program, and what it has in use.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Site {
    /// The function's name. In stripped code, the addresses from there outwards.
    pub function: String,
    /// Its file, if the program has debug information.
    pub file: Option<String>,
    /// The line in that file.
    pub line: Option<u32>,
    /// Bytes in use. In a difference it can be negative.
    pub bytes: i64,
    /// Blocks in use.
    pub blocks: i64,
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sign = if self.bytes < 0 { '-' } else { ' ' };
        write!(f, "{sign}{:>10}  {}", Bytes(self.bytes.unsigned_abs() as usize), self.function)?;
        self.file.iter().try_for_each(|file| write!(f, " at {file}"))?;
        self.line.iter().try_for_each(|line| write!(f, ":{line}"))
    }
}

/// The innermost frame in the program's own crates. Where nothing says which those are, the crate
/// that the runtime called is taken for one.
pub(super) fn innermost_own(frames: &[Frame<'_>]) -> usize {
    let in_called_crate = || {
        let beyond_runtime = frames.iter().rev().filter(|frame| frame.origin > Origin::Runtime);
        let called = beyond_runtime.filter_map(Frame::crate_name).next()?;
        frames.iter().position(|frame| frame.crate_name().as_ref() == Some(&called))
    };
    frames
        .iter()
        .position(|frame| frame.origin == Origin::Own)
        .or_else(in_called_crate)
        .unwrap_or(0)
}

/// The `count` largest, where `choose` picks the site among a stack's frames.
pub(super) fn top(
    snapshot: &Snapshot,
    count: usize,
    choose: fn(&[Frame<'_>]) -> usize,
) -> Vec<Site> {
    let mut sums = BTreeMap::<_, (i64, i64)>::new();
    for (frames, values) in snapshot.in_use() {
        let site = match &frames[choose(&frames)..] {
            [] => (Cow::from(NO_STACK), None, None),
            [Frame { function: Some(function), file, line, .. }, ..] => {
                ((*function).into(), *file, *line)
            }
            // Any of these may be the allocator's, so only all of them tell two sites apart.
            frames => {
                let unnamed = frames.iter().take_while(|frame| frame.function.is_none());
                (snapshot.symbols().addresses_text(unnamed.map(|it| it.address)).into(), None, None)
            }
        };
        let (bytes, blocks) = sums.entry(site).or_default();
        (*bytes, *blocks) = (*bytes + values[BYTES_IN_USE], *blocks + values[BLOCKS_IN_USE]);
    }
    let mut sums: Vec<_> = sums.into_iter().filter(|(_, (bytes, _))| *bytes != 0).collect();
    sums.sort_by_key(|&(_, (bytes, _))| Reverse(bytes));
    let sites = sums.into_iter().take(count).map(|((function, file, line), (bytes, blocks))| {
        Site { function: function.into(), file: file.map(String::from), line, bytes, blocks }
    });
    sites.collect()
}
