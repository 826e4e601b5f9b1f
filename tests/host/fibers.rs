//! Windows ends a fiber's local slots when the fiber is deleted, although its thread goes on.

use crate::block::Block;
use crate::harness::{Case, case};
use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

type Pointer = *mut c_void;

#[link(name = "kernel32")]
unsafe extern "system" {
    fn ConvertThreadToFiber(data: Pointer) -> Pointer;
    fn CreateFiber(stack: usize, run: extern "system" fn(Pointer), data: Pointer) -> Pointer;
    fn SwitchToFiber(fiber: Pointer);
    fn DeleteFiber(fiber: Pointer);
    fn WaitForSingleObject(handle: Pointer, millis: u32) -> u32;
    fn CreateThread(
        attributes: *const c_void,
        stack: usize,
        run: extern "system" fn(Pointer) -> u32,
        data: Pointer,
        flags: u32,
        id: *mut u32,
    ) -> Pointer;
}

pub fn cases() -> Vec<Case> {
    vec![case(a_thread_keeps_its_cache_when_its_first_fiber_is_deleted).pooled()]
}

/// A cache gives the block that was freed last, and a slab the one with the lowest address.
fn has_cache() -> bool {
    let mut blocks = [200; 2].map(Block::filled);
    blocks.sort_by_key(|block| block.span().start);
    let last = blocks[1].span();
    drop(blocks);
    Block::filled(200).span() == last
}

/// The thread is not one of std's, which would have used the heap before it had a fiber.
fn a_thread_keeps_its_cache_when_its_first_fiber_is_deleted() {
    static HAS_KEPT_IT: AtomicBool = AtomicBool::new(false);
    extern "system" fn first_use(home: Pointer) {
        assert!(has_cache());
        // SAFETY: `home` is this thread's other fiber, which is not running.
        unsafe { SwitchToFiber(home) };
    }
    extern "system" fn run(_: Pointer) -> u32 {
        // SAFETY: the new fiber is deleted once, after it has switched back.
        unsafe {
            let fiber = CreateFiber(0, first_use, ConvertThreadToFiber(null_mut()));
            SwitchToFiber(fiber);
            DeleteFiber(fiber);
        }
        HAS_KEPT_IT.store(has_cache(), Relaxed);
        0
    }
    // SAFETY: `run` ignores its argument, and the handle stays open.
    unsafe { WaitForSingleObject(CreateThread(null(), 0, run, null_mut(), 0, null_mut()), !0) };
    assert!(HAS_KEPT_IT.load(Relaxed));
}
