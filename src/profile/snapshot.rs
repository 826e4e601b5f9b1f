//! A profile at one moment, and the ways to read it.

use super::pprof;
use super::symbols::{Frame, Symbols};
use crate::accounts::samples;
use crate::host::hooks::scratch;
use crate::stats::Bytes;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, Write};
use std::sync::OnceLock;

const SITES_PRINTED: usize = 10;

/// Estimates, in the order of Go's heap profiles: blocks and bytes allocated, and those in use.
pub(super) type Values = [i64; 4];
const BLOCKS_IN_USE: usize = 2;
const BYTES_IN_USE: usize = 3;

/// Estimates of what each stack has allocated and still has. It prints as its top call sites.
///
/// Its memory, and that of looking up names, is outside the heap and its limit.
#[derive(Clone)]
pub struct Snapshot {
    /// By return addresses, innermost first.
    stacks: BTreeMap<Vec<usize>, Values>,
    pub(super) interval: u32,
    dropped: u64,
    symbols: OnceLock<Symbols>,
}

/// The innermost line of a stack that is not the standard library's, and what it has in use.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Site {
    /// The function's name, or its address in a stripped program.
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

impl Snapshot {
    pub(crate) fn take() -> io::Result<Self> {
        let (table, shards) = samples::copy().ok_or(io::ErrorKind::OutOfMemory)?;
        if table.run == 0 {
            return Err(io::Error::other(
                "there is no heap profile: set MILLPOND_PROFILE, or call millpond::profile::start",
            ));
        }
        let mut in_use = vec![(0.0, 0.0); table.all().len()];
        for (_, entry) in shards.iter().flat_map(|shard| shard.iter()) {
            if let Some(sum) =
                in_use.get_mut(entry.stack as usize).filter(|_| entry.run == table.run)
            {
                *sum = (sum.0 + entry.blocks_meant, sum.1 + entry.blocks_meant * entry.size as f64);
            }
        }
        let rows = table.all().iter().zip(in_use).filter(|(stack, _)| stack.blocks != 0.0);
        let stacks = rows.map(|(stack, (blocks, bytes))| {
            let values =
                [stack.blocks, stack.bytes, blocks, bytes].map(|value| value.round() as i64);
            (stack.frames().to_vec(), values)
        });
        let (interval, dropped) = (table.interval, table.dropped);
        Ok(Self { stacks: stacks.collect(), interval, dropped, symbols: OnceLock::new() })
    }

    /// What has changed since an earlier snapshot of the same run of sampling.
    pub fn since(&self, earlier: &Self) -> Self {
        scratch::with(|| {
            let mut stacks = self.stacks.clone();
            for (frames, before) in &earlier.stacks {
                let values = stacks.entry(frames.clone()).or_default();
                values.iter_mut().zip(before).for_each(|(value, before)| *value -= before);
            }
            stacks.retain(|_, values| *values != Values::default());
            Self { stacks, symbols: OnceLock::new(), ..*self }
        })
    }

    /// The estimate of the bytes in use, of those allocated while sampling was on.
    pub fn bytes_in_use(&self) -> i64 {
        self.stacks.values().map(|values| values[BYTES_IN_USE]).sum()
    }

    /// Samples that found no room: the tables hold 32,768 stacks and about a million live samples.
    pub fn dropped_samples(&self) -> u64 {
        self.dropped
    }

    /// Each stack's frames, innermost first and without the allocator's, and its values.
    pub(super) fn named(&self) -> impl Iterator<Item = (Vec<&Frame>, Values)> {
        let look_up = || Symbols::of(self.stacks.keys().flatten().copied());
        let symbols = self.symbols.get_or_init(|| scratch::with(look_up));
        self.stacks.iter().map(|(addresses, values)| (symbols.frames(addresses), *values))
    }

    /// The bytes in use by each path of function names, outermost first.
    pub(crate) fn paths(&self) -> BTreeMap<Vec<&str>, i64> {
        let mut paths = BTreeMap::<_, i64>::new();
        for (frames, values) in self.named() {
            let path = frames.iter().rev().map(|frame| frame.function.as_str()).collect();
            *paths.entry(path).or_default() += values[BYTES_IN_USE];
        }
        paths.retain(|_, bytes| *bytes > 0);
        paths
    }

    /// The `count` call sites with the most bytes in use, largest first.
    pub fn top(&self, count: usize) -> Vec<Site> {
        scratch::with(|| {
            let mut sums = BTreeMap::<&Frame, (i64, i64)>::new();
            for (frames, values) in self.named() {
                let (bytes, blocks) = sums.entry(frames[0]).or_default();
                (*bytes, *blocks) =
                    (*bytes + values[BYTES_IN_USE], *blocks + values[BLOCKS_IN_USE]);
            }
            let mut sums: Vec<_> = sums.into_iter().filter(|(_, (bytes, _))| *bytes != 0).collect();
            sums.sort_by_key(|&(_, (bytes, _))| Reverse(bytes));
            let site = |(frame, (bytes, blocks)): (&Frame, _)| {
                let Frame { function, file, line } = frame.clone();
                Site { function, file, line, bytes, blocks }
            };
            sums.into_iter().take(count).map(site).collect()
        })
    }

    /// Writes a gzipped pprof profile with Go's four heap sample types, and the names inside it.
    pub fn write_pprof(&self, mut out: impl Write) -> io::Result<()> {
        out.write_all(&scratch::with(|| pprof::encode(self))?)?;
        out.flush()
    }

    /// Writes a line of `outer;inner BYTES` for each stack with bytes in use, for flame graphs.
    pub fn write_folded(&self, mut out: impl Write) -> io::Result<()> {
        let line = |(path, bytes): (Vec<&str>, i64)| {
            // An array type in a name has the separator.
            let names: Vec<_> = path.iter().map(|name| name.replace([';', '\n'], ",")).collect();
            format!("{} {bytes}\n", names.join(";"))
        };
        let text: String = scratch::with(|| self.paths().into_iter().map(line).collect());
        out.write_all(text.as_bytes())?;
        out.flush()
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sign = if self.bytes < 0 { '-' } else { ' ' };
        write!(f, "{sign}{:>10}  {}", Bytes(self.bytes.unsigned_abs() as usize), self.function)?;
        match (&self.file, self.line) {
            (Some(file), Some(line)) => write!(f, " at {file}:{line}"),
            _ => Ok(()),
        }
    }
}

impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("top call sites, by estimated bytes in use")?;
        self.top(SITES_PRINTED).iter().try_for_each(|site| write!(f, "\n{site}"))?;
        match self.dropped {
            0 => Ok(()),
            dropped => write!(f, "\n{dropped} samples were dropped, since a table was full"),
        }
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Snapshot"))
            .field("stacks", &self.stacks.len())
            .field("bytes_in_use", &self.bytes_in_use())
            .finish_non_exhaustive()
    }
}
