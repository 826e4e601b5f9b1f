//! A stand-in for `libcuda` that follows the driver's documented rules as strictly as it can.
//!
//! - Queued work runs only when the host waits for it, so a missing fence gives wrong data.
//! - A destroyed stream's handle goes to the next stream.
//! - Calls need the right current context, and obey the capture and mapping rules.
//! - As on a card, a plain free waits for every stream, a handle can be mapped twice, and
//!   allocations are aligned to 512 bytes and no better.
//! - Memory that is released under queued work, or used after its release, is a *violation*.
//!
//! The `stand_in_*` functions inject errors and read counters. Each device has a state of its
//! own, so tests that use different devices can run in parallel. Calls take no time to speak
//! of, but the waits are counted, and so is what the calls for memory cost on an H200.

#![allow(non_snake_case, reason = "the names are the driver's")]

mod blas;
mod card;
mod control;
#[path = "../../../src/device/sim/costs.rs"]
mod costs;
mod device;
mod graph;
mod kernel;
mod mapping;
mod memory;
mod pool;
mod stream;
mod work;

use card::Card;
use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// A `CUresult` other than success.
type Code = u32;
type Status = Result<(), Code>;

const INVALID_VALUE: Code = 1;
const OUT_OF_MEMORY: Code = 2;
const NOT_INITIALIZED: Code = 3;
const INVALID_DEVICE: Code = 101;
const INVALID_CONTEXT: Code = 201;
const INVALID_HANDLE: Code = 400;
const ILLEGAL_STATE: Code = 401;
const NOT_FOUND: Code = 500;
const NOT_READY: Code = 600;
const ILLEGAL_ADDRESS: Code = 700;
const NOT_SUPPORTED: Code = 801;
const CAPTURE_UNSUPPORTED: Code = 900;
const CAPTURE_INVALIDATED: Code = 901;
const CAPTURE_MERGE: Code = 902;
const CAPTURE_UNJOINED: Code = 904;
const CAPTURE_ISOLATION: Code = 905;
const CAPTURE_IMPLICIT: Code = 906;
const CAPTURED_EVENT: Code = 907;
const CAPTURE_WRONG_THREAD: Code = 908;

const DEVICES: usize = 64;
const CAPACITY: usize = 1 << 30;
const ALIGN: usize = 512;
const PAGE: usize = 2 << 20;
/// Contexts, handles and addresses carry their device's ordinal, plus one, from this bit up.
const DEVICE_SHIFT: u32 = 48;

static CARDS: [Mutex<Card>; DEVICES] = [const { Mutex::new(Card::new()) }; DEVICES];

/// For each card, whether it may have a capture or an error. Until then `cuStreamIsCapturing`
/// takes no lock, as in the driver. Set under the card's lock, and no memory is reached through it.
static EVENTFUL: [AtomicBool; DEVICES] = [const { AtomicBool::new(false) }; DEVICES];

/// A locked card.
struct Guard(MutexGuard<'static, Card>);

impl Deref for Guard {
    type Target = Card;

    fn deref(&self) -> &Card {
        &self.0
    }
}

impl DerefMut for Guard {
    fn deref_mut(&mut self) -> &mut Card {
        &mut self.0
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let is_eventful = self.sticky.is_some() || self.captures != 0;
        let flag = &EVENTFUL[ordinal_of(self.context)];
        if flag.load(Relaxed) != is_eventful {
            flag.store(is_eventful, Relaxed);
        }
    }
}

thread_local! {
    static CURRENT_CONTEXT: Cell<usize> = const { Cell::new(0) };
}

/// The device's context, which is also the base of its handles and addresses.
fn context_of(ordinal: usize) -> usize {
    (ordinal + 1) << DEVICE_SHIFT
}

fn ordinal_of(handle: usize) -> usize {
    (handle >> DEVICE_SHIFT).wrapping_sub(1)
}

/// The card that `handle` belongs to, healthy or not.
fn lock(handle: usize) -> Result<Guard, Code> {
    let ordinal = ordinal_of(handle);
    let card = CARDS.get(ordinal).ok_or(INVALID_HANDLE)?;
    let mut card = card.lock().unwrap_or_else(PoisonError::into_inner);
    card.context = context_of(ordinal);
    Ok(Guard(card))
}

fn card_of(handle: usize) -> Result<Guard, Code> {
    let card = lock(handle)?;
    card.health().map(|()| card)
}

fn current_card() -> Result<Guard, Code> {
    match CURRENT_CONTEXT.get() {
        0 => Err(INVALID_CONTEXT),
        context => card_of(context),
    }
}

/// The current card, for a call that is barred while a stream is being captured.
fn current_card_outside_capture() -> Result<Guard, Code> {
    let mut card = current_card()?;
    card.check_no_capture().map(|()| card)
}

/// The card of a stream. The default streams' handles mean those of the current context.
fn card_of_stream(stream: usize) -> Result<Guard, Code> {
    if stream >> DEVICE_SHIFT == 0 { current_card() } else { card_of(stream) }
}

/// A pointer that the caller passes for a result.
#[repr(transparent)]
struct Out<T>(*mut T);

impl<T> Out<T> {
    fn set(self, value: T) -> Status {
        if self.0.is_null() {
            return Err(INVALID_VALUE);
        }
        // SAFETY: an `Out` only comes from a C caller, who must pass room for one `T`.
        unsafe { self.0.write(value) };
        Ok(())
    }
}

/// Exports driver functions. Each is counted, can be made to fail, and needs `cuInit` first.
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            let run = || -> Status { $body };
            control::enter(stringify!($name)).and_then(|()| run()).err().unwrap_or(0)
        }
    )*};
}
use export;
