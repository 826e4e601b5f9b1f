//! The driver's virtual-memory calls. The caller has made the context current.

use super::context::check;
use crate::device::engine::driver::{Code, RawHandle};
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

pub(super) fn create(device: sys::CUdevice, size: usize) -> Result<RawHandle, Code> {
    let (mut handle, properties) = (0, properties(device));
    // SAFETY: the driver writes one handle to a local, and reads a struct of the right layout.
    check(unsafe { sys::cuMemCreate(&mut handle, size, (&raw const properties).cast(), 0) })?;
    Ok(RawHandle(handle))
}

/// # Safety
///
/// The range is unmapped pages of a reservation, and has the size of the handle.
pub(super) unsafe fn map(
    device: sys::CUdevice,
    start: u64,
    size: usize,
    handle: RawHandle,
) -> Result<(), Code> {
    let rights = Rights { location: properties(device).location, flags: READ_WRITE };
    // SAFETY: the range is the caller's to map, and nobody sees it unless both calls succeed. The
    // driver reads one struct of the right layout.
    unsafe {
        check(sys::cuMemMap(start, size, 0, handle.0, 0))?;
        check(sys::cuMemSetAccess(start, size, (&raw const rights).cast(), 1))
            .inspect_err(|_| _ = sys::cuMemUnmap(start, size))
    }
}
