//! The C library's calls, replaced at link time by ones that fail on demand.

use libc::{c_int, c_long, c_void, off_t};
use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Map = 1,
    Unmap,
    Remap,
    Advise,
    Spawn,
}

static KIND: AtomicUsize = AtomicUsize::new(0);
static FIRST: AtomicUsize = AtomicUsize::new(0);
static END: AtomicUsize = AtomicUsize::new(0);
static CALLS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static IS_EXEMPT: Cell<bool> = const { Cell::new(false) };
}

/// Fails the calls of this kind whose numbers are in `failing`.
pub fn arm(kind: Kind, failing: std::ops::Range<usize>) {
    FIRST.store(failing.start, Relaxed);
    END.store(failing.end, Relaxed);
    KIND.store(kind as usize, Relaxed);
}

/// Returns whether any call failed.
pub fn disarm() -> bool {
    KIND.store(0, Relaxed);
    CALLS.load(Relaxed) > FIRST.load(Relaxed)
}

/// For the test's own calls.
pub fn exempt<R>(work: impl FnOnce() -> R) -> R {
    IS_EXEMPT.set(true);
    (work(), IS_EXEMPT.set(false)).0
}

fn fails(kind: Kind) -> bool {
    KIND.load(Relaxed) == kind as usize
        && !IS_EXEMPT.get()
        && (FIRST.load(Relaxed)..END.load(Relaxed)).contains(&CALLS.fetch_add(1, Relaxed))
}

/// # Safety
///
/// The arguments are sound for the system call `number`.
unsafe fn call_or_fail(must_fail: bool, number: c_long, [a, b, c, d, e, f]: [usize; 6]) -> c_long {
    // SAFETY: as the caller promises, and `errno` is this thread's.
    unsafe {
        if must_fail {
            *libc::__errno_location() = libc::ENOMEM;
            return -1;
        }
        libc::syscall(number, a, b, c, d, e, f)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mmap(
    at: usize,
    size: usize,
    access: c_int,
    flags: c_int,
    file: c_int,
    offset: off_t,
) -> c_long {
    // std maps a signal stack for each thread.
    let must_fail = flags & libc::MAP_STACK == 0 && fails(Kind::Map);
    let arguments = [at, size, access as usize, flags as usize, file as usize, offset as usize];
    // SAFETY: they are the caller's.
    unsafe { call_or_fail(must_fail, libc::SYS_mmap, arguments) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn munmap(at: usize, size: usize) -> c_int {
    // SAFETY: the arguments are the caller's.
    unsafe { call_or_fail(fails(Kind::Unmap), libc::SYS_munmap, [at, size, 0, 0, 0, 0]) as c_int }
}

/// It is variadic in C, which on these processors passes integers in the same way.
#[unsafe(no_mangle)]
unsafe extern "C" fn mremap(at: usize, size: usize, new: usize, flags: c_int, to: usize) -> c_long {
    let to = if flags & libc::MREMAP_FIXED == 0 { 0 } else { to };
    // SAFETY: the arguments are the caller's.
    unsafe {
        call_or_fail(fails(Kind::Remap), libc::SYS_mremap, [at, size, new, flags as usize, to, 0])
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn madvise(at: usize, size: usize, advice: c_int) -> c_int {
    let arguments = [at, size, advice as usize, 0, 0, 0];
    // SAFETY: they are the caller's.
    unsafe { call_or_fail(fails(Kind::Advise), libc::SYS_madvise, arguments) as c_int }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_create(
    thread: usize,
    attributes: usize,
    run: usize,
    with: usize,
) -> c_int {
    type Create = unsafe extern "C" fn(usize, usize, usize, usize) -> c_int;
    if fails(Kind::Spawn) {
        return libc::EAGAIN;
    }
    // SAFETY: the next function of this name is the C library's, and has this signature.
    unsafe {
        let real = libc::dlsym(libc::RTLD_NEXT, c"pthread_create".as_ptr());
        std::mem::transmute::<*mut c_void, Create>(real)(thread, attributes, run, with)
    }
}
