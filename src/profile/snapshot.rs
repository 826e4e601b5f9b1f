//! A profile at one moment, and the ways to read it.

use super::paths::{Detail, Paths};
use super::pprof;
use super::sites::{self, Site};
use super::stacks::{BYTES_IN_USE, Stacks, Values};
use super::symbols::{Frame, Symbols};
use crate::host::{self, hooks::scratch};
use std::fmt;
use std::io::{self, Write};
use std::sync::OnceLock;
use std::time::SystemTime;

const SITES_PRINTED: usize = 10;
/// A snapshot that the heap takes for itself has this many stacks, and one more for so many bytes
/// held. At the default interval that is four times as many as can have a sample in use.
const FEWEST_STACKS: usize = 1024;
const BYTES_PER_STACK: usize = 128 << 10;

/// Estimates of what each stack has allocated and still has. It prints as [`top_own`](Self::top_own).
///
/// Its memory, and that of looking up names, is outside the heap and its limit, and goes back to the
/// OS when it is dropped.
pub struct Snapshot {
    pub(super) stacks: Stacks,
    pub(super) time: SystemTime,
    /// In a difference, the time of the earlier snapshot.
    pub(super) since: Option<SystemTime>,
    symbols: OnceLock<Symbols>,
}

impl Clone for Snapshot {
    fn clone(&self) -> Self {
        scratch::with(|| Self {
            stacks: self.stacks.clone(),
            symbols: self.symbols.clone(),
            ..*self
        })
    }
}

impl Snapshot {
    pub(super) fn take(most_stacks: usize) -> io::Result<Self> {
        let stacks = scratch::with(|| Stacks::take(most_stacks))?;
        Ok(Self { stacks, time: SystemTime::now(), since: None, symbols: OnceLock::new() })
    }

    /// One whose size follows the heap's, so that it fits beside a full one.
    pub(crate) fn take_largest() -> io::Result<Self> {
        Self::take(FEWEST_STACKS + host::stats().bytes_held / BYTES_PER_STACK)
    }

    /// What has changed since an earlier snapshot of the same run of sampling.
    pub fn since(&self, earlier: &Self) -> Self {
        scratch::with(|| {
            let mut stacks = self.stacks.clone();
            for (key, before) in &earlier.stacks.rows {
                let values = stacks.rows.entry(key.clone()).or_default();
                values.iter_mut().zip(before).for_each(|(value, before)| *value -= before);
            }
            stacks.rows.retain(|_, values| *values != Values::default());
            Self { stacks, time: self.time, since: Some(earlier.time), symbols: OnceLock::new() }
        })
    }

    /// The estimate of the bytes in use, of those allocated while sampling was on.
    pub fn bytes_in_use(&self) -> i64 {
        self.stacks.rows.values().map(|values| values[BYTES_IN_USE]).sum()
    }

    /// Samples that found no room: the tables hold 32,768 stacks and about a million live samples.
    pub fn dropped_samples(&self) -> u64 {
        self.stacks.dropped
    }

    pub(super) fn symbols(&self) -> &Symbols {
        let addresses = self.stacks.rows.keys().flat_map(|key| key.addresses.iter().copied());
        self.symbols.get_or_init(|| scratch::with(|| Symbols::of(addresses)))
    }

    /// The frames and values of each stack that has bytes in use.
    pub(super) fn in_use(&self) -> impl Iterator<Item = (Vec<Frame<'_>>, Values)> {
        let rows = self.stacks.rows.iter().filter(|(_, values)| values[BYTES_IN_USE] != 0);
        rows.map(|(key, values)| (self.symbols().frames(&key.addresses), *values))
    }

    /// The `count` call sites with the most bytes in use, largest first. A stack's site is its
    /// innermost line that is neither the allocator's nor the standard library's.
    pub fn top(&self, count: usize) -> Vec<Site> {
        scratch::with(|| sites::top(self, count, |_| 0))
    }

    /// Like [`top`](Self::top), but by the innermost line in the program's own crates: the handler
    /// that parses, rather than the parser.
    ///
    /// Those are the crates whose files are not from a registry, from Git or vendored. Without debug
    /// information it is the program's main crate, or else the one that the runtime called.
    pub fn top_own(&self, count: usize) -> Vec<Site> {
        scratch::with(|| sites::top(self, count, sites::innermost_own))
    }

    /// Writes a gzipped pprof profile with Go's four heap sample types, and the names inside it.
    ///
    /// On Linux it has the mappings and their build ids, so `pprof` can name a stripped program.
    pub fn write_pprof(&self, mut out: impl Write) -> io::Result<()> {
        out.write_all(&scratch::with(|| pprof::encode(self))?)?;
        out.flush()
    }

    /// Writes a line of `outer;inner BYTES` for each stack with bytes in use, for flame graphs.
    pub fn write_folded(&self, mut out: impl Write) -> io::Result<()> {
        let paths = scratch::with(|| Paths::of(self, Detail::Full));
        // An array type in a name has the separator.
        let name = |&step: &u32| paths.steps[step as usize].label.replace([';', '\n'], ",");
        let line = |(path, bytes): &(Vec<u32>, i64)| {
            format!("{} {bytes}\n", path.iter().map(name).collect::<Vec<_>>().join(";"))
        };
        for some in paths.all.chunks(16) {
            out.write_all(scratch::with(|| some.iter().map(line).collect::<String>()).as_bytes())?;
        }
        out.flush()
    }
}

impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("top call sites, by estimated bytes in use")?;
        self.top_own(SITES_PRINTED).iter().try_for_each(|site| write!(f, "\n{site}"))?;
        match self.stacks.dropped {
            0 => Ok(()),
            dropped => write!(f, "\n{dropped} samples were dropped, since a table was full"),
        }
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Snapshot"))
            .field("stacks", &self.stacks.rows.len())
            .field("bytes_in_use", &self.bytes_in_use())
            .finish_non_exhaustive()
    }
}
