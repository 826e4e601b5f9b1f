//! Modules and launches. The stand-in cannot run PTX: it knows `axpy` and `spin` by their names.

use crate::work::Work;
use crate::*;
use std::ffi::{CStr, c_char, c_void};

/// What a function's handle adds to its module's, which is a multiple of eight.
const AXPY: usize = 1;
const SPIN: usize = 2;

export! {
    fn cuModuleLoadData(out: Out<usize>, image: *const c_char) {
        let mut card = current_card_outside_capture()?;
        // SAFETY: the caller passes PTX, which is a C string.
        let text = unsafe { CStr::from_ptr(image) }.to_string_lossy().into_owned();
        let module = card.new_handle();
        card.modules.insert(module, text);
        out.set(module)
    }

    // cudarc's module loader refers to it.
    fn cuModuleLoad(_out: usize, _path: usize) {
        Err(NOT_SUPPORTED)
    }

    fn cuModuleUnload(module: usize) {
        current_card()?.modules.remove(&module).map(drop).ok_or(INVALID_HANDLE)
    }

    fn cuModuleGetFunction(out: Out<usize>, module: usize, name: *const c_char) {
        let card = card_of(module)?;
        let text = card.modules.get(&module).ok_or(INVALID_HANDLE)?;
        // SAFETY: the caller passes a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        match &*name {
            _ if !text.contains(&format!(".entry {name}(")) => Err(NOT_FOUND),
            "axpy" => out.set(module + AXPY),
            "spin" => out.set(module + SPIN),
            _ => Err(NOT_FOUND),
        }
    }

    fn cuLaunchKernel(
        function: usize,
        blocks: u32,
        _blocks_y: u32,
        _blocks_z: u32,
        threads: u32,
        _threads_y: u32,
        _threads_z: u32,
        _shared: u32,
        stream: usize,
        arguments: *const [*const c_void; 4],
        _extra: usize,
    ) {
        let mut card = current_card()?;
        card.modules.get(&(function & !7)).ok_or(INVALID_HANDLE)?;
        // All work here lasts until the host waits for it.
        if function & 7 == SPIN {
            return card.submit(stream, Work::Spin);
        }
        // SAFETY: the caller passes pointers to `axpy`'s arguments: a float, two addresses and a count.
        let (factor, x, y, count) = unsafe {
            let [factor, x, y, count] = *arguments;
            (*factor.cast(), *x.cast(), *y.cast(), *count.cast::<u32>())
        };
        let count = count.min(blocks.saturating_mul(threads)) as usize;
        card.submit(stream, Work::Axpy { factor, x, y, count })
    }
}
