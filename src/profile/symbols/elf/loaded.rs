//! The program and the libraries that are loaded.

use super::file::build_id_in;
use crate::profile::symbols::{Image, Mapping};
use crate::sys::memory::page_size;
use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::{env, ptr, slice};

/// The program comes first.
pub(super) fn images() -> Vec<Image> {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, to: *mut c_void) -> c_int {
        // SAFETY: `to` is the vector below, and the loader keeps the image during the call.
        unsafe { (*to.cast::<Vec<Image>>()).push(describe(&*info)) };
        0
    }
    let mut images = Vec::<Image>::new();
    // SAFETY: `add` uses its last argument as that vector.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut images).cast()) };
    if let Some(program) = images.first_mut() {
        program.path = env::current_exe().unwrap_or_default();
    }
    images
}

/// # Safety
///
/// The loader filled in `info`, and its image stays loaded during the call.
unsafe fn describe(info: &libc::dl_phdr_info) -> Image {
    let bias = info.dlpi_addr as usize;
    let mut image = Image { bias, ..Image::default() };
    if !info.dlpi_name.is_null() {
        // SAFETY: the name is a C string.
        image.path = OsStr::from_bytes(unsafe { CStr::from_ptr(info.dlpi_name) }.to_bytes()).into();
    }
    for index in 0..info.dlpi_phnum.into() {
        // SAFETY: there are that many headers.
        let header = unsafe { &*info.dlpi_phdr.add(index) };
        let (start, len) = (bias.wrapping_add(header.p_vaddr as usize), header.p_memsz as usize);
        if header.p_type == libc::PT_LOAD && header.p_flags & libc::PF_X != 0 {
            let slack = start % page_size();
            let addresses = start - slack..(start + len).next_multiple_of(page_size());
            let offset = (header.p_offset as usize).saturating_sub(slack);
            image.mappings.push(Mapping { addresses, offset });
        } else if header.p_type == libc::PT_NOTE && image.build_id.is_none() && start != bias {
            // SAFETY: notes that have an address are loaded there, and are never written.
            let notes = unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(start), len) };
            image.build_id = build_id_in(notes, header.p_align as usize);
        }
    }
    image
}
