//! Charges blocks to the thread's budget, credits their owners, and refuses or waits at a limit.

use super::calls::{Calls, Contents, resized};
use crate::accounts::budgets::current::{self, WhenOver};
use crate::accounts::budgets::marks::{self, Mark};
use crate::accounts::budgets::{ROOT, Room, TREE, Whole, amount};
use crate::host::{HEAP, granted_size, limit, switch, thread};
use crate::layer::Refusal;
use crate::records::Id;
use crate::source::AllocError;
use crate::sys::sync::Futex;
use core::alloc::Layout;
use core::cell::Cell;
use core::hint::black_box;
use core::task::Waker;
use core::time::Duration;
use core::{mem, ptr};
use std::panic::catch_unwind;

/// How often a thread under `Wait` asks a full heap again. It stays out of the heap's own queue,
/// where it would hold up those who have a deadline.
const ASK_PERIOD: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Attempt {
    None,
    /// The heap is serving this thread. What it asks of C's `malloc` meanwhile must not wait.
    UnderWay,
    MetHeapLimit,
}

std::thread_local! {
    static ATTEMPT: Cell<Attempt> = const { Cell::new(Attempt::None) };
}

/// The heap, as the root of the budgets. It is full at its brim, a little under its limit: work is
/// stopped only when it next yields or checks, and the heap cannot be overdrawn until then.
pub(crate) struct WholeHeap;

impl Whole for WholeHeap {
    fn room(&self) -> Option<Room> {
        limit::room().map(|(capacity, used)| Room { capacity, used })
    }

    #[inline]
    fn shortfall(&self) -> usize {
        limit::shortfall()
    }

    fn watch(&self, on: bool) {
        switch::watch_for_budgets(on);
    }

    fn wake(&self, waker: Waker) {
        // A panic would cost the futures after this one their wake. Its payload's drop may panic too.
        mem::forget(catch_unwind(|| outside_budgets(|| waker.wake())));
    }
}

/// Runs `work` with the thread in `budget`, on which the caller has a handle.
#[inline]
pub(crate) fn in_budget<R>(budget: Id, when_over: WhenOver, work: impl FnOnce() -> R) -> R {
    struct Return((Id, WhenOver));
    impl Drop for Return {
        #[inline]
        fn drop(&mut self) {
            move_thread(self.0.0, self.0.1);
        }
    }
    let _return = Return(move_thread(budget, when_over));
    // The optimiser treats allocation as having no effect, and could move it out of the budget.
    let result = black_box(work)();
    black_box(&result);
    result
}

/// Runs the heap's own `work`, which no budget is to pay for or hold up.
pub(crate) fn outside_budgets<R>(work: impl FnOnce() -> R) -> R {
    in_budget(ROOT, WhenOver::Overdraw, work)
}

#[inline]
fn move_thread(budget: Id, when_over: WhenOver) -> (Id, WhenOver) {
    let left = current::replace(budget, when_over);
    // The paths that serve straight from the thread's cache can only overdraw.
    if (left.1 == WhenOver::Overdraw) != (when_over == WhenOver::Overdraw) {
        thread::divert(when_over != WhenOver::Overdraw);
    }
    left
}

/// Hears of the heap's refusal, and says whether the program has asked for it to go unreported.
pub(crate) fn expects_refusal(refusal: Refusal) -> bool {
    let is_limit =
        matches!(refusal.error, AllocError::OverLimit { .. } | AllocError::TooLarge { .. });
    if ATTEMPT.get() == Attempt::UnderWay && is_limit && HEAP.limited().limit().is_some() {
        ATTEMPT.set(Attempt::MetHeapLimit);
    }
    current::is_impatient()
}

/// Marks a new block as the thread's budget's, if it counts. Returns what to charge for it.
#[inline]
pub(super) fn mark(addr: usize, size: usize) -> i64 {
    let mark = Mark { owner: current::id(), bytes: marks::weight(size) };
    let is_marked = mark.owner != ROOT && marks::counts(addr, size) && marks::put(addr, size, mark);
    if is_marked { amount(mark.bytes) } else { 0 }
}

#[inline]
pub(super) fn charge(bytes: i64) {
    if bytes != 0 {
        current::post(bytes);
    }
}

#[inline]
pub(super) fn credit(mark: Mark) {
    match mark.owner == current::id() {
        true => current::post(-amount(mark.bytes)),
        false => _ = TREE.shift(mark.owner, -amount(mark.bytes)),
    }
}

/// Comes before the block is given up, since another thread may get its address at once.
#[inline]
fn lift(block: *mut u8, layout: Layout) -> Option<Mark> {
    let size = granted_size(layout);
    marks::counts(block.addr(), size).then(|| marks::take(block.addr(), size))?
}

/// Gets a block of `layout` from `obtain`, and charges it. `old` is the mark and the size of one that
/// it replaces, which is credited unless the result is null.
#[inline(always)]
fn serve(layout: Layout, old: (Option<Mark>, usize), obtain: impl Fn() -> *mut u8) -> *mut u8 {
    let size = granted_size(layout);
    let own = old.0.filter(|mark| mark.owner == current::id()).map_or(0, |mark| mark.bytes);
    let is_strict = current::is_impatient() && ATTEMPT.get() == Attempt::None;
    let (block, claimed) = match is_strict {
        true => obtain_within_limits(size.saturating_sub(own), size.saturating_sub(old.1), &obtain),
        false => (obtain(), 0),
    };
    if block.is_null() {
        charge(-claimed);
        return block;
    }
    // First, so that a common ancestor never counts the block twice.
    if let Some(others) = old.0.filter(|_| own == 0) {
        credit(others);
    }
    charge(mark(block.addr(), size) - claimed - amount(own));
    if claimed != 0 {
        TREE.note_peaks(current::id());
    }
    block
}

/// Returns the block or null, and in either case what has been charged for it. The heap grows by
/// less than the budget if the block was another's. One that does not grow needs no room, but may
/// have to move, for which the heap can be too full.
#[inline(never)]
fn obtain_within_limits(
    growth: usize,
    heap_growth: usize,
    obtain: &dyn Fn() -> *mut u8,
) -> (*mut u8, i64) {
    let (id, waits) = (current::id(), current::when_over() == WhenOver::Wait);
    loop {
        let claimed = match heap_growth {
            0 => Ok(0),
            _ if waits => Ok(TREE.claim(id, growth)),
            _ => TREE.try_claim(id, growth),
        };
        let Ok(claimed) = claimed else { return (ptr::null_mut(), 0) };
        ATTEMPT.set(Attempt::UnderWay);
        let has_room = has_heap_room(heap_growth);
        let block = if has_room { obtain() } else { ptr::null_mut() };
        let met_limit = ATTEMPT.replace(Attempt::None) == Attempt::MetHeapLimit || !has_room;
        if !(block.is_null() && met_limit && waits) {
            return (block, claimed);
        }
        charge(-claimed);
        wait_for_heap(id, heap_growth);
    }
}

/// Tells the listeners what is lacking, unless nothing that they could free would do.
#[inline]
fn has_heap_room(growth: usize) -> bool {
    if growth == 0 || limit::past_brim(growth) == 0 {
        return true;
    }
    limit::follow_container();
    let excess = limit::past_brim(growth);
    if excess != 0 && growth <= limit::brim() {
        limit::tell_listeners(excess);
    }
    excess == 0
}

#[cold]
fn wait_for_heap(id: Id, growth: usize) {
    let own_use = || if id == ROOT { 0 } else { TREE.used(id) };
    let can_others_help = || own_use().saturating_add(growth) <= limit::brim();
    let could_help = can_others_help();
    ATTEMPT.set(Attempt::UnderWay);
    TREE.blocked_at(id, ROOT, could_help, || {
        loop {
            Futex::new(0).wait(0, Some(ASK_PERIOD));
            if has_heap_room(growth) || can_others_help() != could_help {
                break;
            }
        }
    });
    ATTEMPT.set(Attempt::None);
}

#[inline(always)]
fn is_outside() -> bool {
    current::id() == ROOT && current::when_over() == WhenOver::Overdraw
}

pub(crate) struct Budgeted<C>(C);

impl<C: Calls> Budgeted<C> {
    #[inline(never)]
    fn allocate_inside(layout: Layout, contents: Contents) -> *mut u8 {
        serve(layout, (None, 0), || C::allocate(layout, contents))
    }

    /// # Safety
    ///
    /// As for [`Calls::resize`].
    #[inline(never)]
    unsafe fn resize_and_move_charge(block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        let (lifted, size) = (lift(block, layout), granted_size(layout));
        // SAFETY: as the caller promises. A try that fails leaves the block as it was.
        let moved = unsafe {
            serve(resized(layout, new_size), (lifted, size), || C::resize(block, layout, new_size))
        };
        // The mark's place is there already, so this cannot fail.
        lifted.filter(|_| moved.is_null()).map(|mark| marks::put(block.addr(), size, mark));
        moved
    }
}

// SAFETY: blocks come from `C` and go back to it unchanged.
unsafe impl<C: Calls> Calls for Budgeted<C> {
    #[inline(always)]
    fn allocate(layout: Layout, contents: Contents) -> *mut u8 {
        match is_outside() {
            true => C::allocate(layout, contents),
            false => Self::allocate_inside(layout, contents),
        }
    }

    #[inline(always)]
    unsafe fn release(block: *mut u8, layout: Layout) {
        let lifted = switch::has_budgets().then(|| lift(block, layout)).flatten();
        // SAFETY: as the caller promises.
        unsafe { C::release(block, layout) };
        // Last, so that whoever it wakes finds the memory free.
        if let Some(mark) = lifted {
            credit(mark);
        }
    }

    #[inline(always)]
    unsafe fn resize(block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: as the caller promises.
        unsafe {
            match is_outside() && !switch::has_budgets() {
                true => C::resize(block, layout, new_size),
                false => Self::resize_and_move_charge(block, layout, new_size),
            }
        }
    }
}
