//! The driver's virtual-memory calls. The caller has made the context current.

use super::context::check;
use crate::device::engine::driver::Code;
use cudarc::driver::sys::{self, CUdevice_attribute, CUmemAllocationGranularity_flags};
use std::ffi::c_void;
use std::ptr;

// The bindings spell these structs differently from version to version. The layouts are fixed.
#[repr(C)]
#[derive(Clone, Copy)]
struct Location {
    kind: u32,
    device: i32,
}

#[repr(C)]
struct Properties {
    kind: u32,
    handle_types: u32,
    location: Location,
    windows_metadata: *mut c_void,
    flags: [u8; 8],
}

#[repr(C)]
struct Rights {
    location: Location,
    flags: u32,
}

const _: () = assert!(size_of::<Properties>() == size_of::<sys::CUmemAllocationProp>());
const _: () = assert!(size_of::<Rights>() == size_of::<sys::CUmemAccessDesc>());

const LOCATION_DEVICE: u32 = 1;
const ALLOCATION_PINNED: u32 = 1;
const READ_WRITE: u32 = 3;

fn properties(device: sys::CUdevice) -> Properties {
    Properties {
        kind: ALLOCATION_PINNED,
        handle_types: 0,
        location: Location { kind: LOCATION_DEVICE, device },
        windows_metadata: ptr::null_mut(),
        flags: [0; 8],
    }
}

pub(super) fn page_size(device: sys::CUdevice) -> Result<Option<usize>, Code> {
    let attribute = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED;
    let mut supported = 0;
    // SAFETY: the driver writes one integer to a local.
    check(unsafe { sys::cuDeviceGetAttribute(&mut supported, attribute, device) })?;
    if supported == 0 {
        return Ok(None);
    }
    let (mut size, properties) = (0, properties(device));
    let least = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    // SAFETY: the driver writes one size to a local, and reads a struct of the right layout.
    check(unsafe {
        sys::cuMemGetAllocationGranularity(&mut size, (&raw const properties).cast(), least)
    })?;
    Ok(Some(size).filter(|size| size.is_power_of_two()))
}

/// Maps each page by itself, since a mapping cannot be unmapped in part.
///
/// # Safety
///
/// The range is whole unmapped pages of a reservation.
pub(super) unsafe fn map(
    device: sys::CUdevice,
    start: usize,
    size: usize,
    page: usize,
) -> Result<(), Code> {
    let properties = properties(device);
    let rights = Rights { location: properties.location, flags: READ_WRITE };
    let mut mapped = 0;
    let mut map_all = || {
        while mapped < size {
            let mut handle = 0;
            // SAFETY: the driver writes one handle to a local. The page is the caller's to map.
            // The mapping alone keeps the memory, so the handle can go at once.
            unsafe {
                check(sys::cuMemCreate(&mut handle, page, (&raw const properties).cast(), 0))?;
                let result = check(sys::cuMemMap((start + mapped) as u64, page, 0, handle, 0));
                sys::cuMemRelease(handle);
                result?;
            }
            mapped += page;
        }
        // SAFETY: the range is mapped, and the driver reads one struct of the right layout.
        check(unsafe { sys::cuMemSetAccess(start as u64, size, (&raw const rights).cast(), 1) })
    };
    let result = map_all();
    if result.is_err() {
        // SAFETY: these pages were mapped just now, and nobody has seen them.
        let _ = unsafe { unmap(start, mapped, page) };
    }
    result
}

/// # Safety
///
/// The range is whole pages that [`map`] mapped, and nothing uses them.
pub(super) unsafe fn unmap(start: usize, size: usize, page: usize) -> Result<(), Code> {
    (start..start + size).step_by(page).try_for_each(|start| {
        // SAFETY: each page is one whole mapping that the caller gives up.
        check(unsafe { sys::cuMemUnmap(start as u64, page) })
    })
}
