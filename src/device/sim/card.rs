//! The state of a simulated card: its memory, streams, events and graphs.

use super::contents::{Byte, Contents};
use super::order::{Clock, Order, StreamId};
use super::ranges::Ranges;
use crate::device::engine::driver::{Access, Code, RawStream, Transfer};
use std::collections::BTreeMap;
use std::ops::Range;
use std::{ptr, slice};

pub(super) const PAGE: usize = 2 << 20;
const VIOLATIONS_KEPT: usize = 1000;
/// Above anything that the host hands out, so that no real memory has a simulated address.
const FIRST_ADDRESS: usize = 1 << (usize::BITS - 2);

#[derive(Clone)]
pub(super) enum Work {
    Transfer(Transfer, usize),
    Kernel(Range<usize>, Access),
}

#[derive(Default)]
pub(crate) struct Card {
    pub(crate) outside: usize,
    pub(crate) reserved: usize,
    pub(crate) peak_reserved: usize,
    pub(crate) driver_allocs: u64,
    pub(crate) driver_calls: u64,
    pub(crate) violations: Vec<String>,
    /// Fails every call from now on.
    pub(crate) fault: Option<Code>,
    /// The size of each allocation, pinned ones included.
    pub(super) sizes: BTreeMap<usize, usize>,
    pub(super) order: Order,
    pub(super) events: BTreeMap<usize, Clock>,
    pub(super) captures: BTreeMap<StreamId, Vec<Work>>,
    pub(super) graphs: BTreeMap<usize, Vec<Work>>,
    backed: Ranges<()>,
    contents: Contents,
    addresses_used: usize,
    handles_used: usize,
}

impl Card {
    pub(crate) fn finish_work(&mut self) {
        self.order.complete_all();
    }

    pub(super) fn new_handle(&mut self) -> usize {
        self.handles_used += 1;
        RawStream::PER_THREAD.0 + self.handles_used
    }

    /// Addresses are never issued twice, and ranges never touch.
    pub(super) fn new_addresses(&mut self, size: usize) -> Result<usize, Code> {
        let start = FIRST_ADDRESS + self.addresses_used;
        let end = start.checked_add(size).and_then(|end| end.checked_add(2 * PAGE));
        self.addresses_used = end.ok_or(Code::OUT_OF_MEMORY)? / PAGE * PAGE - FIRST_ADDRESS;
        Ok(start)
    }

    pub(super) fn free_bytes(&self, capacity: usize) -> usize {
        capacity.saturating_sub(self.outside).saturating_sub(self.reserved)
    }

    pub(super) fn back(&mut self, range: Range<usize>, driver_allocs: usize) {
        if self.backed.bytes_within(range.clone()) > 0 {
            self.flag(format!("{} mapped twice", describe(&range)));
        }
        self.reserved += range.len();
        self.peak_reserved = self.peak_reserved.max(self.reserved);
        self.driver_allocs += driver_allocs as u64;
        self.backed.set(range, ());
    }

    pub(super) fn unback(&mut self, range: Range<usize>) {
        self.check_idle(range.clone());
        self.check_backed(&range);
        self.reserved -= self.backed.bytes_within(range.clone());
        self.backed.clear(range.clone());
        self.contents.forget(range);
    }

    pub(super) fn is_backed_anywhere(&self, range: Range<usize>) -> bool {
        self.backed.bytes_within(range) > 0
    }

    pub(super) fn check_idle(&mut self, range: Range<usize>) {
        if let Some(stream) = self.order.release(range.clone()) {
            let what = describe(&range);
            self.flag(format!("{what} released while stream {stream} may use them"));
        }
    }

    /// Runs `work` at once, or adds it to the stream's capture.
    ///
    /// # Safety
    ///
    /// Host memory that the work names is valid, and nobody else is using it.
    pub(super) unsafe fn submit(&mut self, stream: StreamId, work: Work) {
        if let Some(capture) = self.captures.get_mut(&stream) {
            return capture.push(work);
        }
        match work {
            Work::Kernel(range, access) => self.use_card(stream, range, access),
            Work::Transfer(Transfer::Zero { to }, size) => {
                self.use_card(stream, to..to + size, Access::Write);
                self.contents.zero(to..to + size);
            }
            Work::Transfer(Transfer::Copy { from, to }, size) => {
                self.use_card(stream, from..from + size, Access::Read);
                self.use_card(stream, to..to + size, Access::Write);
                self.contents.copy(from..from + size, to);
            }
            Work::Transfer(Transfer::Upload { host, to }, size) => {
                self.use_any(stream, host..host + size, Access::Read);
                self.use_card(stream, to..to + size, Access::Write);
                let host = ptr::with_exposed_provenance::<Byte>(host);
                // SAFETY: the caller promises `size` readable bytes there.
                self.contents.write(to, unsafe { slice::from_raw_parts(host, size) });
            }
            Work::Transfer(Transfer::Download { from, host }, size) => {
                self.use_card(stream, from..from + size, Access::Read);
                self.use_any(stream, host..host + size, Access::Write);
                let host = ptr::with_exposed_provenance_mut::<Byte>(host);
                // SAFETY: the caller promises `size` bytes there that nobody else is using.
                self.contents.read(from, unsafe { slice::from_raw_parts_mut(host, size) });
            }
        }
    }

    fn flag(&mut self, violation: String) {
        if self.violations.len() < VIOLATIONS_KEPT {
            self.violations.push(violation);
        }
    }

    fn use_card(&mut self, stream: StreamId, range: Range<usize>, access: Access) {
        self.check_backed(&range);
        self.use_any(stream, range, access);
    }

    fn use_any(&mut self, stream: StreamId, range: Range<usize>, access: Access) {
        if let Some(other) = self.order.access(stream, range.clone(), access) {
            self.flag(format!(
                "{} used on stream {stream}, not ordered after their use on stream {other}",
                describe(&range)
            ));
        }
    }

    fn check_backed(&mut self, range: &Range<usize>) {
        if self.backed.bytes_within(range.clone()) != range.len() {
            self.flag(format!("{} used with no memory behind them", describe(range)));
        }
    }
}

fn describe(range: &Range<usize>) -> String {
    format!("{} bytes at {:#x}", range.len(), range.start)
}
