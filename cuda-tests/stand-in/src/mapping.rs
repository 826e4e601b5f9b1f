//! Virtual memory: reserve, create, map, set access, and the way back.

use crate::card::{Origin, Physical};
use crate::*;

const PINNED: u32 = 1;
const ON_DEVICE: u32 = 1;
const READ_WRITE: u32 = 3;

fn check_pages(numbers: &[usize]) -> Status {
    let whole = numbers.iter().all(|&number| number != 0 && number.is_multiple_of(PAGE));
    if whole { Ok(()) } else { Err(INVALID_VALUE) }
}

impl Card {
    fn is_location(&self, kind: u32, device: u32) -> bool {
        kind == ON_DEVICE && context_of(device as usize) == self.context
    }

    /// The mappings that make up a range exactly. None may be cut.
    fn mappings(&self, start: usize, size: usize) -> Result<Vec<(usize, usize)>, Code> {
        let (mut at, mut found) = (start, Vec::new());
        while at < start + size {
            let region = self.regions.get(&at).ok_or(INVALID_VALUE)?;
            let Origin::Mapping { handle, .. } = region.origin else { return Err(INVALID_VALUE) };
            found.push((at, handle));
            at += region.size;
        }
        if at == start + size { Ok(found) } else { Err(INVALID_VALUE) }
    }

    fn has_mapping_in(&self, start: usize, size: usize) -> bool {
        let last = self.regions.range(..start + size).next_back();
        last.is_some_and(|(at, region)| at + region.size > start)
    }

    fn update_physical(&mut self, handle: usize, change: impl FnOnce(&mut Physical)) -> Status {
        let memory = self.physical.get_mut(&handle).ok_or(INVALID_VALUE)?;
        change(memory);
        if memory.released && memory.mappings == 0 {
            self.used -= memory.bytes.len();
            self.physical.remove(&handle);
        }
        Ok(())
    }
}

export! {
    fn cuMemGetAllocationGranularity(out: Out<usize>, _properties: usize, _option: u32) {
        out.set(PAGE)
    }

    fn cuMemAddressReserve(out: Out<usize>, size: usize, _align: usize, _hint: usize, _flags: u64) {
        let mut card = current_card_outside_capture()?;
        check_pages(&[size])?;
        let start = card.new_addresses(size)?;
        card.reservations.insert(start, size);
        out.set(start)
    }

    fn cuMemAddressFree(start: usize, size: usize) {
        let mut card = current_card_outside_capture()?;
        if card.reservations.get(&start) != Some(&size) || card.has_mapping_in(start, size) {
            card.violate("cuMemAddressFree did not get one whole, empty reservation");
            return Err(INVALID_VALUE);
        }
        card.reservations.remove(&start);
        Ok(())
    }

    fn cuMemCreate(out: Out<usize>, size: usize, properties: *const [u32; 4], _flags: u64) {
        let mut card = current_card_outside_capture()?;
        check_pages(&[size])?;
        // SAFETY: the caller passes a `CUmemAllocationProp`, which starts with four integers.
        let [kind, _, location, device] = *unsafe { properties.as_ref() }.ok_or(INVALID_VALUE)?;
        if kind != PINNED || !card.is_location(location, device) {
            return Err(INVALID_VALUE);
        }
        card.time += costs::CREATE;
        card.charge(size)?;
        let handle = card.new_handle();
        card.physical.insert(handle, Physical { bytes: vec![0; size], released: false, mappings: 0 });
        out.set(handle)
    }

    fn cuMemRelease(handle: usize) {
        let mut card = current_card()?;
        card.time += costs::RELEASE;
        card.update_physical(handle, |memory| memory.released = true)
    }

    fn cuMemMap(start: usize, size: usize, offset: usize, handle: usize, _flags: u64) {
        let mut card = current_card_outside_capture()?;
        check_pages(&[start, size])?;
        let reservation = card.reservations.range(..=start).next_back();
        let reserved = reservation.is_some_and(|(at, length)| start + size <= at + length);
        let memory = card.physical.get(&handle).filter(|it| !it.released && it.bytes.len() == size);
        if offset != 0 || !reserved || memory.is_none() || card.has_mapping_in(start, size) {
            return Err(INVALID_VALUE);
        }
        card.add_region(start, size, Origin::Mapping { handle, accessible: false });
        card.time += costs::MAP;
        card.update_physical(handle, |memory| memory.mappings += 1)
    }

    fn cuMemSetAccess(start: usize, size: usize, rights: *const [u32; 3], count: usize) {
        let mut card = current_card_outside_capture()?;
        // SAFETY: the caller passes a `CUmemAccessDesc`, which is three integers.
        let [location, device, flags] = *unsafe { rights.as_ref() }.ok_or(INVALID_VALUE)?;
        if count != 1 || !card.is_location(location, device) {
            return Err(INVALID_VALUE);
        }
        for (at, handle) in card.mappings(start, size)? {
            card.time += costs::SET_ACCESS;
            let origin = Origin::Mapping { handle, accessible: flags == READ_WRITE };
            card.regions.entry(at).and_modify(|region| region.origin = origin);
        }
        Ok(())
    }

    fn cuMemUnmap(start: usize, size: usize) {
        let mut card = current_card_outside_capture()?;
        let mappings = card.mappings(start, size).inspect_err(|_| {
            card.violate("cuMemUnmap did not get whole mappings");
        })?;
        card.check_idle(start..start + size);
        mappings.into_iter().try_for_each(|(at, handle)| {
            card.time += costs::UNMAP;
            card.regions.remove(&at);
            card.update_physical(handle, |memory| memory.mappings -= 1)
        })
    }
}
