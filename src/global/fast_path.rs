//! The fast path. It takes no lock, makes no atomic read-modify-write, and calls nothing.

use super::{HostHeap, shell};
use crate::host::geometry::{CLASS_BY_SIZE, last_byte};
use crate::host::heap::{Cache, Owned};
use crate::host::{hooks, thread};
use crate::sys;
use core::alloc::{GlobalAlloc, Layout};
use core::ptr;

/// The thread's cache and the class for a size, if the fast path may serve that size.
#[inline(always)]
fn fast_class(cache: &'static Cache, size: usize, align: usize) -> Option<(Owned<'static>, usize)> {
    let last = last_byte(size, align);
    // SAFETY: a gate is zero, or the cache is this thread's and the gate is `SMALL_MAX`, which
    // the table covers.
    (sys::HAS_PAGES && last < cache.gate()).then(|| unsafe {
        (Owned::new(cache), usize::from(*CLASS_BY_SIZE.get_unchecked(last / 8)))
    })
}

#[inline(always)]
fn pop(cache: &'static Cache, size: usize, align: usize) -> Option<*mut u8> {
    let (own, class) = fast_class(cache, size, align)?;
    // SAFETY: the table has classes.
    unsafe { own.pop(class) }.map(ptr::with_exposed_provenance_mut)
}

/// # Safety
///
/// `block` is live, has this layout, and is not used again.
#[inline(always)]
unsafe fn push_or_release(block: *mut u8, layout: Layout) {
    let cache = thread::fast_cache();
    if let Some((own, class)) = fast_class(cache, layout.size(), layout.align())
        && !hooks::is_marked(block)
    {
        let bin = cache.bin_for(class, block.addr());
        // SAFETY: the bin is one of the block's class, and the caller gives the block up.
        if unsafe { own.push(bin, block.expose_provenance()) } {
            return;
        }
    }
    // SAFETY: the caller's promises are the ones that this needs.
    unsafe { shell::release(block, layout.size(), layout.align(), cache) };
}

// SAFETY: a block is taken out of exactly one bin, slab or free range, and its size and alignment
// follow from the layout alone, so a free finds the same class. The slow paths cannot unwind.
unsafe impl GlobalAlloc for HostHeap {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let cache = thread::fast_cache();
        // SAFETY: the two are those of a layout, and the cache is this thread's.
        let slowly = || unsafe { shell::allocate(layout.size(), layout.align(), cache) };
        pop(cache, layout.size(), layout.align()).unwrap_or_else(slowly)
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        let cache = thread::fast_cache();
        let Some(block) = pop(cache, layout.size(), layout.align()) else {
            // SAFETY: the two are those of a layout, and the cache is this thread's.
            return unsafe { shell::allocate_zeroed(layout.size(), layout.align(), cache) };
        };
        // SAFETY: the block has at least that many bytes, and nobody else has it.
        unsafe { block.write_bytes(0, layout.size()) };
        block
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are the ones that this needs.
        sys::keeping_error_in_free(|| unsafe { push_or_release(block, layout) });
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        let (cache, align) = (thread::fast_cache(), layout.align());
        if let Some((own, old_class)) = fast_class(cache, layout.size(), align)
            && let Some((_, new_class)) = fast_class(cache, new_size, align)
            && !hooks::is_marked(block)
        {
            if old_class == new_class {
                own.add_other_allocations(1);
                return ptr::with_exposed_provenance_mut(block.addr());
            }
            // SAFETY: the table has classes.
            if let Some(moved) = unsafe { own.pop(new_class) } {
                let moved = ptr::with_exposed_provenance_mut(moved);
                // SAFETY: the blocks are distinct and both have that many bytes. The caller gives
                // up the old one, which has this layout.
                unsafe {
                    ptr::copy_nonoverlapping(block, moved, layout.size().min(new_size));
                    self.dealloc(block, layout);
                }
                return moved;
            }
        }
        // SAFETY: the caller's promises are the ones that this needs.
        unsafe { shell::resize(block, layout.size(), align, new_size, cache) }
    }
}
