//! The C functions, behind pointers. Called by name, the optimiser would fold them away.

use std::hint::black_box;

pub const MIB: usize = 1 << 20;

macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        pub unsafe fn $name($($argument: $type),*) $(-> $result)? {
            unsafe extern "C" {
                fn $name($($argument: $type),*) $(-> $result)?;
            }
            // SAFETY: the caller keeps C's rules for the function.
            unsafe { black_box($name as unsafe extern "C" fn($($type),*) $(-> $result)?)($($argument),*) }
        }
    )*};
}

functions! {
    fn malloc(size: usize) -> *mut u8;
    fn calloc(count: usize, size: usize) -> *mut u8;
    fn realloc(block: *mut u8, size: usize) -> *mut u8;
    fn reallocarray(block: *mut u8, count: usize, size: usize) -> *mut u8;
    fn aligned_alloc(align: usize, size: usize) -> *mut u8;
    fn posix_memalign(result: *mut *mut u8, align: usize, size: usize) -> i32;
    fn memalign(align: usize, size: usize) -> *mut u8;
    fn valloc(size: usize) -> *mut u8;
    fn pvalloc(size: usize) -> *mut u8;
    fn malloc_usable_size(block: *mut u8) -> usize;
    fn malloc_trim(padding: usize) -> i32;
    fn free(block: *mut u8);
}

pub fn errno() -> i32 {
    std::io::Error::last_os_error().raw_os_error().unwrap()
}

pub fn set_errno(value: i32) {
    // SAFETY: the location is valid for as long as this thread runs.
    unsafe { *libc::__errno_location() = value };
}
