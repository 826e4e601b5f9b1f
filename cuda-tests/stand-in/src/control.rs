//! What tests use to steer and inspect the stand-in.

use crate::{Code, NOT_INITIALIZED, Status, context_of, lock};
use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Set by `cuInit`, and cleared for good in a forked child. No memory is reached through it.
pub(crate) static USABLE: AtomicBool = AtomicBool::new(false);

struct Failure {
    function: String,
    skip: u32,
    code: Code,
}

thread_local! {
    static CALLS: Cell<u64> = const { Cell::new(0) };
    static FAILURE: RefCell<Option<Failure>> = const { RefCell::new(None) };
    static BEFORE_RECORD: Cell<Option<extern "C" fn()>> = const { Cell::new(None) };
}

pub(crate) fn enter(function: &str) -> Status {
    CALLS.set(CALLS.get() + 1);
    if function == "cuEventRecord" {
        BEFORE_RECORD.take().inspect(|callback| callback());
    }
    let injected = FAILURE.try_with(|failure| {
        let mut failure = failure.borrow_mut();
        let due = failure.as_mut().filter(|due| due.function == function)?;
        if due.skip == 0 {
            return failure.take().map(|due| due.code);
        }
        due.skip -= 1;
        None
    });
    if let Ok(Some(code)) = injected {
        return Err(code);
    }
    let works_early = ["cuInit", "cuGetErrorString", "cuGetErrorName"];
    if USABLE.load(Relaxed) || works_early.contains(&function) {
        Ok(())
    } else {
        Err(NOT_INITIALIZED)
    }
}

/// Driver calls made by this thread.
#[unsafe(no_mangle)]
extern "C" fn stand_in_calls() -> u64 {
    CALLS.get()
}

/// Makes one call of `function` by this thread fail with `code`, after `skip` that succeed.
#[unsafe(no_mangle)]
unsafe extern "C" fn stand_in_fail(function: *const c_char, skip: u32, code: Code) {
    // SAFETY: the caller passes a C string.
    let function = unsafe { CStr::from_ptr(function) }.to_string_lossy().into_owned();
    FAILURE.set(Some(Failure { function, skip, code }));
}

/// Runs `callback` at the start of this thread's next `cuEventRecord`, to widen a race.
#[unsafe(no_mangle)]
extern "C" fn stand_in_before_record(callback: extern "C" fn()) {
    BEFORE_RECORD.set(Some(callback));
}

/// Withdraws this thread's injected failure. Returns whether it had already struck.
#[unsafe(no_mangle)]
extern "C" fn stand_in_disarm() -> bool {
    FAILURE.take().is_none()
}

/// Makes every later call on a device fail with `code`, as after a faulting kernel.
#[unsafe(no_mangle)]
extern "C" fn stand_in_poison(device: usize, code: Code) {
    lock(context_of(device)).expect("no such device").sticky = Some(code);
}

#[unsafe(no_mangle)]
extern "C" fn stand_in_violations(device: usize) -> usize {
    lock(context_of(device)).expect("no such device").violations
}

/// The calls on a device that had to wait for queued work.
#[unsafe(no_mangle)]
extern "C" fn stand_in_waits(device: usize) -> usize {
    lock(context_of(device)).expect("no such device").waits
}

/// What a device's calls for memory would have taken on a card, without the waits.
#[unsafe(no_mangle)]
extern "C" fn stand_in_microseconds(device: usize) -> u64 {
    lock(context_of(device)).expect("no such device").time.as_micros() as u64
}

/// Makes the last `bytes` of a device's memory count as free, and yet fail to be allocated.
#[unsafe(no_mangle)]
extern "C" fn stand_in_strand(device: usize, bytes: usize) {
    lock(context_of(device)).expect("no such device").stranded = bytes;
}

/// Pieces of work that are queued on a device and have not run.
#[unsafe(no_mangle)]
extern "C" fn stand_in_queued(device: usize) -> usize {
    let card = lock(context_of(device)).expect("no such device");
    card.streams.iter().map(|stream| stream.queue.len()).sum()
}

/// Streams of a device that were created and not destroyed.
#[unsafe(no_mangle)]
extern "C" fn stand_in_streams(device: usize) -> usize {
    lock(context_of(device)).expect("no such device").stream_handles.len()
}
