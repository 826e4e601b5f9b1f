//! The state of one device, and its bytes.

use crate::graph::UserObject;
use crate::stream::{Event, Stream};
use crate::work::Work;
use crate::*;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::thread::ThreadId;
use std::time::Duration;

/// Bytes are stored under this mask, so that fresh memory is not zero yet costs no host pages.
const MASK: u8 = 0xa5;

/// What a process can reserve on x86-64.
const ADDRESS_SPACE: usize = 1 << 47;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Origin {
    Plain,
    Pool,
    Graph,
    Mapping { handle: usize, accessible: bool },
}

pub(crate) struct Region {
    pub size: usize,
    /// Empty for a mapping, whose bytes are its handle's.
    bytes: Vec<u8>,
    pub origin: Origin,
}

/// Memory from `cuMemCreate`. It lasts until it is both released and unmapped.
pub(crate) struct Physical {
    pub bytes: Vec<u8>,
    pub released: bool,
    pub mappings: usize,
}

pub(crate) struct Card {
    pub context: usize,
    pub sticky: Option<Code>,
    pub violations: usize,
    pub waits: usize,
    pub time: Duration,
    pub is_active: bool,
    /// How many captures are running.
    pub captures: usize,
    pub used: usize,
    pub stranded: usize,
    pub regions: BTreeMap<usize, Region>,
    pub reservations: BTreeMap<usize, usize>,
    pub physical: BTreeMap<usize, Physical>,
    pub pinned: BTreeMap<usize, usize>,
    pub pool: pool::Pool,
    /// Every stream that ever was, since a destroyed one's work goes on.
    pub streams: Vec<Stream>,
    pub stream_handles: BTreeMap<usize, usize>,
    /// The legacy stream, under `None`, and each thread's own.
    pub default_streams: Vec<(Option<ThreadId>, usize)>,
    pub events: BTreeMap<usize, Event>,
    pub graphs: BTreeMap<usize, Vec<Work>>,
    pub user_objects: BTreeMap<usize, Arc<UserObject>>,
    pub modules: BTreeMap<usize, String>,
    addresses_used: usize,
    handles_used: usize,
}

impl Card {
    pub const fn new() -> Self {
        Self {
            context: 0,
            sticky: None,
            violations: 0,
            waits: 0,
            time: Duration::ZERO,
            is_active: false,
            captures: 0,
            used: 0,
            stranded: 0,
            regions: BTreeMap::new(),
            reservations: BTreeMap::new(),
            physical: BTreeMap::new(),
            pinned: BTreeMap::new(),
            pool: pool::Pool::new(),
            streams: Vec::new(),
            stream_handles: BTreeMap::new(),
            default_streams: Vec::new(),
            events: BTreeMap::new(),
            graphs: BTreeMap::new(),
            user_objects: BTreeMap::new(),
            modules: BTreeMap::new(),
            addresses_used: 1 << 32,
            handles_used: 1 << 20,
        }
    }

    pub fn health(&self) -> Status {
        self.sticky.map_or(Ok(()), Err)
    }

    pub fn violate(&mut self, what: &str) {
        eprintln!("cuda stand-in: violation: {what}");
        self.violations += 1;
    }

    pub fn new_handle(&mut self) -> usize {
        self.handles_used += 8;
        self.context + self.handles_used
    }

    pub fn new_addresses(&mut self, size: usize) -> Result<usize, Code> {
        if size > 1 << 40 || self.addresses_used + size > ADDRESS_SPACE {
            return Err(OUT_OF_MEMORY);
        }
        let start = self.context + self.addresses_used;
        self.addresses_used += size.next_multiple_of(PAGE) + PAGE;
        Ok(start)
    }

    pub fn charge(&mut self, size: usize) -> Status {
        if size > (CAPACITY - self.used).saturating_sub(self.stranded) {
            return Err(OUT_OF_MEMORY);
        }
        self.used += size;
        Ok(())
    }

    pub fn add_region(&mut self, start: usize, size: usize, origin: Origin) {
        let own = if matches!(origin, Origin::Mapping { .. }) { 0 } else { size };
        self.regions.insert(start, Region { size, bytes: vec![0; own], origin });
    }

    /// Counts a violation if queued work touches memory that is about to go.
    pub fn check_idle(&mut self, range: Range<usize>) {
        let mut queued = self.streams.iter().flat_map(|stream| &stream.queue);
        if queued.any(|work| work.touches(&range)) {
            self.violate(&format!("{:#x} was released under queued work", range.start));
        }
    }

    /// Visits the stored bytes of `range`, region by region.
    fn visit(&mut self, mut range: Range<usize>, mut visit: impl FnMut(&mut [u8])) -> Status {
        while !range.is_empty() {
            let (start, region) =
                self.regions.range_mut(..=range.start).next_back().ok_or(ILLEGAL_ADDRESS)?;
            let offset = range.start - start;
            let barred = matches!(region.origin, Origin::Mapping { accessible: false, .. });
            if barred || offset >= region.size {
                return Err(ILLEGAL_ADDRESS);
            }
            let length = range.len().min(region.size - offset);
            let bytes = match region.origin {
                Origin::Mapping { handle, .. } => {
                    &mut self.physical.get_mut(&handle).ok_or(ILLEGAL_ADDRESS)?.bytes
                }
                _ => &mut region.bytes,
            };
            visit(&mut bytes[offset..offset + length]);
            range.start += length;
        }
        Ok(())
    }

    /// The check that the driver makes when a copy is queued.
    pub fn check_range(&mut self, start: usize, size: usize) -> Status {
        self.visit(start..start + size, |_| ()).map_err(|_| INVALID_VALUE)
    }

    pub fn read(&mut self, start: usize, size: usize) -> Result<Vec<u8>, Code> {
        let mut bytes = Vec::with_capacity(size);
        self.visit(start..start + size, |part| bytes.extend(part.iter().map(|byte| byte ^ MASK)))?;
        Ok(bytes)
    }

    pub fn write(&mut self, start: usize, mut bytes: &[u8]) -> Status {
        self.visit(start..start + bytes.len(), |part| {
            part.iter_mut().zip(bytes).for_each(|(to, from)| *to = from ^ MASK);
            bytes = &bytes[part.len()..];
        })
    }

    pub fn fill(&mut self, start: usize, size: usize, value: u8) -> Status {
        self.visit(start..start + size, |part| part.fill(value ^ MASK))
    }

    pub fn read_floats(&mut self, start: usize, count: usize) -> Result<Vec<f32>, Code> {
        let bytes = self.read(start, count * 4)?;
        Ok(bytes.as_chunks().0.iter().map(|&float| f32::from_ne_bytes(float)).collect())
    }

    pub fn write_floats(&mut self, start: usize, floats: impl Iterator<Item = f32>) -> Status {
        self.write(start, &floats.flat_map(f32::to_ne_bytes).collect::<Vec<_>>())
    }
}
