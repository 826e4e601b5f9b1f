//! Turning the samples into an estimate for each stack.

use crate::accounts::samples::call_stacks::{CallStackId, MOST_FRAMES};
use crate::accounts::samples::{self, Marked, Totals};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;

/// Estimates, in the order of Go's heap profiles: blocks and bytes allocated, and those in use.
pub(super) type Values = [i64; 4];
pub(super) const BLOCKS_IN_USE: usize = 2;
pub(super) const BYTES_IN_USE: usize = 3;
const BYTES_ALLOCATED: usize = 1;

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    /// Return addresses, innermost first. None for the stacks that found no room.
    pub(super) addresses: Box<[usize]>,
    /// Only blocks in use know their budget.
    pub(super) budget: Option<Box<str>>,
}

#[derive(Clone)]
pub(super) struct Stacks {
    pub(super) rows: BTreeMap<Key, Values>,
    pub(super) interval: u32,
    pub(super) dropped: u64,
}

/// Blocks and bytes.
type Sum = [f64; 2];

impl Stacks {
    /// Keeps the frames of the `most` rows with the most bytes, and sums the rest.
    pub(super) fn take(most: usize) -> io::Result<Self> {
        loop {
            let totals = samples::totals().ok_or(io::ErrorKind::OutOfMemory)?;
            if totals.run == 0 {
                return Err(io::Error::other(
                    "there is no heap profile: set MILLPOND_PROFILE, or call millpond::profile::start",
                ));
            }
            let mut rows = estimates(&totals).ok_or(io::ErrorKind::OutOfMemory)?;
            rows.sort_unstable_by_key(|(.., it)| Reverse((it[BYTES_IN_USE], it[BYTES_ALLOCATED])));
            if let Some(rows) = with_frames(totals.run, rows, most) {
                return Ok(Self { rows, interval: totals.interval, dropped: totals.dropped });
            }
        }
    }
}

type Estimate = (CallStackId, Option<Box<str>>, Values);

/// One for each budget in which a stack has blocks, and one for the rest of what it has allocated.
fn estimates(totals: &Totals) -> Option<Vec<Estimate>> {
    let mut in_use = BTreeMap::<(CallStackId, Option<Box<str>>), Sum>::new();
    samples::for_each(|marked| match marked {
        Marked::Sample { run, stack, size, blocks_meant, budget } if run == totals.run => {
            let budget = budget.map(|name| name.as_str().into());
            let [blocks, bytes] = in_use.entry((stack, budget)).or_default();
            (*blocks, *bytes) = (*blocks + blocks_meant, *bytes + blocks_meant * size as f64);
        }
        _ => {}
    })?;
    let rounded = |[blocks, bytes]: Sum, [blocks_in_use, bytes_in_use]: Sum| {
        [blocks, bytes, blocks_in_use, bytes_in_use].map(|value| value.round() as i64)
    };
    let (mut rows, mut in_use) = (Vec::new(), in_use.into_iter().peekable());
    for (id, stack) in (0..).zip(totals.stacks.iter()) {
        let (mut rest, mut rest_in_use) = ([stack.blocks, stack.bytes], Sum::default());
        while let Some(((_, budget), sum)) = in_use.next_if(|((stack, _), _)| *stack == id) {
            if budget.is_none() {
                rest_in_use = sum;
            } else {
                rest = [0, 1].map(|at| (rest[at] - sum[at]).max(0.0));
                rows.push((id, budget, rounded(sum, sum)));
            }
        }
        rows.push((id, None, rounded(rest, rest_in_use)));
    }
    rows.retain(|(.., values)| *values != Values::default());
    Some(rows)
}

/// `None` if sampling has been started again since the run.
fn with_frames(run: u32, rows: Vec<Estimate>, most: usize) -> Option<BTreeMap<Key, Values>> {
    let (mut kept, mut frames) = (BTreeMap::<Key, Values>::new(), [0; MOST_FRAMES]);
    for (rank, (id, budget, values)) in rows.into_iter().enumerate() {
        let key = match rank < most {
            true => Key { addresses: samples::frames_of(run, id, &mut frames)?.into(), budget },
            false => Key::default(),
        };
        kept.entry(key).or_default().iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
    }
    Some(kept)
}
