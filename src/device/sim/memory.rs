//! The memory of a simulated card: allocations, handles, and the addresses that reach them.
//!
//! Every byte has a physical address. For a plain allocation it is the one that work uses too.

use super::card::{Card, PAGE, describe};
use super::ranges::Ranges;
use crate::device::engine::driver::{ALIGN, Code, RawHandle};
use std::collections::BTreeMap;
use std::ops::Range;

/// Above anything that the host hands out, so that no real memory has a simulated address.
const FIRST_ADDRESS: usize = 1 << (usize::BITS - 2);
/// What a process can reserve on x86-64.
const ADDRESS_SPACE: u64 = 1 << 47;

struct Handle {
    size: usize,
    /// Its mappings, and one more until it is released.
    references: usize,
}

#[derive(Default)]
pub(super) struct Layout {
    /// What to add to an address to get the physical one.
    shifts: Ranges<usize>,
    /// By their physical address, which is also their number.
    handles: BTreeMap<usize, Handle>,
    addresses_used: usize,
    addresses_reserved: u64,
}

impl Layout {
    /// Addresses are never issued twice, and ranges never touch.
    fn new_addresses(&mut self, size: usize) -> Result<usize, Code> {
        let start = FIRST_ADDRESS + self.addresses_used;
        let end = start.checked_add(size).and_then(|end| end.checked_add(2 * PAGE));
        self.addresses_used = end.ok_or(Code::OUT_OF_MEMORY)? / PAGE * PAGE - FIRST_ADDRESS;
        Ok(start)
    }

    pub(super) fn reserve(&mut self, size: usize) -> Result<usize, Code> {
        if size as u64 > ADDRESS_SPACE - self.addresses_reserved {
            return Err(Code::OUT_OF_MEMORY);
        }
        self.new_addresses(size).inspect(|_| self.addresses_reserved += size as u64)
    }

    /// The physical ranges behind `range`, each with its offset in `range`.
    pub(super) fn parts(&self, range: Range<usize>) -> Vec<(usize, Range<usize>)> {
        let physical = |(part, &shift): (Range<usize>, &usize)| {
            (part.start - range.start, part.start.wrapping_add(shift)..part.end.wrapping_add(shift))
        };
        self.shifts.within(range.clone()).map(physical).collect()
    }
}

impl Card {
    pub(super) fn free_bytes(&self, capacity: usize) -> usize {
        capacity.saturating_sub(self.outside).saturating_sub(self.reserved)
    }

    fn charge(&mut self, size: usize) {
        self.reserved += size;
        self.peak_reserved = self.peak_reserved.max(self.reserved);
    }

    fn refund(&mut self, physical: Range<usize>) {
        self.check_idle(physical.clone());
        self.reserved -= physical.len();
        self.contents.forget(physical);
    }

    fn refuse<T>(&mut self, range: &Range<usize>, why: &str) -> Result<T, Code> {
        self.flag(format!("{} {why}", describe(range)));
        Err(Code::INVALID_VALUE)
    }

    pub(super) fn allocate(&mut self, size: usize) -> Result<usize, Code> {
        // No better aligned than on a card.
        let start = self.layout.new_addresses(size)? + ALIGN;
        self.layout.shifts.set(start..start + size, 0);
        self.charge(size);
        self.driver_allocs += 1;
        Ok(start)
    }

    pub(super) fn free(&mut self, range: Range<usize>) {
        self.layout.shifts.clear(range.clone());
        self.refund(range);
    }

    pub(super) fn unreserve(&mut self, range: Range<usize>) -> Result<(), Code> {
        if !self.layout.parts(range.clone()).is_empty() {
            return self.refuse(&range, "unreserved while mapped");
        }
        self.layout.addresses_reserved -= range.len() as u64;
        Ok(())
    }

    pub(super) fn create(&mut self, size: usize) -> Result<RawHandle, Code> {
        let start = self.layout.new_addresses(size)?;
        self.layout.handles.insert(start, Handle { size, references: 1 });
        self.charge(size);
        Ok(RawHandle(start as u64))
    }

    pub(super) fn release(&mut self, handle: RawHandle) -> Result<(), Code> {
        let start = handle.0 as usize;
        let handle = self.layout.handles.get_mut(&start).ok_or(Code::INVALID_VALUE)?;
        handle.references -= 1;
        if let Handle { size, references: 0 } = *handle {
            self.layout.handles.remove(&start);
            self.refund(start..start + size);
        }
        Ok(())
    }

    /// A handle may be mapped several times, and only ever whole.
    pub(super) fn map(&mut self, range: Range<usize>, handle: RawHandle) -> Result<(), Code> {
        let physical = handle.0 as usize;
        if !self.layout.parts(range.clone()).is_empty() {
            return self.refuse(&range, "mapped over another mapping");
        }
        match self.layout.handles.get_mut(&physical) {
            Some(handle) if handle.size == range.len() => handle.references += 1,
            _ => return self.refuse(&range, "mapped, and not to one whole handle"),
        }
        self.layout.shifts.set(range.clone(), physical.wrapping_sub(range.start));
        self.driver_allocs += 1;
        Ok(())
    }

    pub(super) fn unmap(&mut self, range: Range<usize>) -> Result<(), Code> {
        let size_of = |start| self.layout.handles.get(start).map(|handle| handle.size);
        let handle = match &self.layout.parts(range.clone())[..] {
            [(0, part)] if size_of(&part.start) == Some(range.len()) => {
                RawHandle(part.start as u64)
            }
            _ => return self.refuse(&range, "unmapped, and not one whole mapping"),
        };
        self.check_idle(range.clone());
        self.layout.shifts.clear(range);
        self.release(handle)
    }
}
