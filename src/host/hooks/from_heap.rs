//! The three calls, served by the heap itself. These work for any layout, on any thread.

use super::calls::{Calls, Contents, OnRefusal};
use crate::host::geometry::{BINS_BY_SIZE, CLASSES, UNIT, class_for, last_byte};
use crate::host::heap::{Owned, Served};
use crate::host::{HEAP, density, homes, os_pages, thread, upkeep};
use crate::layer::Refusal;
use crate::source::{Addr, Block, Request};
use crate::sys::memory;
use core::alloc::Layout;
use core::cell::Cell;
use core::ptr::{self, NonNull};

/// A block that has been grown to this size gets a segment of its own, which can be remapped.
const GROWING_FROM: usize = 1 << 20;
/// So does any block of this size.
const ALONE_FROM: usize = 32 << 20;
/// From this size a colour may cost one more unit. A smaller block's uses only its slack.
const COLOURED_FROM: usize = 32 << 10;
const CACHE_LINE: usize = 64;
/// An odd number of lines, so that every line of a unit gets its turn.
const COLOUR_STEP: usize = 5 * CACHE_LINE;
/// From this size, having the OS drop dirty pages beats writing zeros that may never be read.
const ZEROED_BY_OS_FROM: usize = 32 << 20;

pub(crate) struct FromHeap<R>(R);

// SAFETY: a block is taken out of exactly one bin, slab or free range, and its size and alignment
// follow from the layout alone, so a free finds the same class.
unsafe impl<R: OnRefusal> Calls for FromHeap<R> {
    #[inline]
    fn allocate(layout: Layout, contents: Contents) -> *mut u8 {
        let (size, align) = (layout.size(), layout.align());
        // SAFETY: there is no old block.
        let Some(Served::New(block)) = (unsafe { obtain::<R>(size, align, None) }) else {
            return ptr::null_mut();
        };
        if contents == Contents::Zeroed {
            // SAFETY: the block is ours, and has at least `size` bytes.
            unsafe { zero(block.addr.as_ptr(), block.dirty.min(size)) };
        }
        block.addr.as_ptr()
    }

    #[inline]
    unsafe fn release(block: *mut u8, layout: Layout) {
        let (size, align) = (layout.size(), layout.align());
        let (own, addr) = (thread::own(), block.expose_provenance());
        // SAFETY: the layout gives the same tier and class as when the block was allocated.
        unsafe {
            match BINS_BY_SIZE.get(last_byte(size.max(1), align) / 8) {
                Some(bins) => {
                    let is_foreign =
                        own.is_some_and(|own| homes::is_foreign(addr, own.cache().home()));
                    HEAP.release_small(own, bins[usize::from(is_foreign)].into(), addr);
                }
                None => HEAP.release_large(own, addr, size),
            }
        }
        upkeep::after_slow_call();
    }

    #[inline]
    unsafe fn resize(block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        let (size, align) = (layout.size(), layout.align());
        if let Some(class) =
            class_for(size, align).filter(|&it| class_for(new_size, align) == Some(it))
        {
            let granted = CLASSES[class].size as usize;
            HEAP.count_directly(thread::own(), granted, granted);
            return ptr::with_exposed_provenance_mut(block.addr());
        }
        // SAFETY: as the caller promises. A new block is distinct from the old, which is given up.
        unsafe {
            match obtain::<R>(new_size, align, Some((block.addr(), size))) {
                Some(Served::New(moved)) => {
                    ptr::copy_nonoverlapping(block, moved.addr.as_ptr(), size.min(new_size));
                    Self::release(block, layout);
                    moved.addr.as_ptr()
                }
                Some(Served::Resized(addr)) => ptr::with_exposed_provenance_mut(addr),
                None => ptr::null_mut(),
            }
        }
    }
}

/// # Safety
///
/// The range is part of a live block that the caller has to itself.
unsafe fn zero(start: *mut u8, size: usize) {
    if size >= ZEROED_BY_OS_FROM {
        let head = start.align_offset(memory::page_size());
        let whole = (size - head) & !(memory::page_size() - 1);
        // SAFETY: the three parts lie inside the range, and the middle one is whole pages.
        unsafe {
            if memory::zero_pages(NonNull::new_unchecked(start.add(head)), whole) {
                start.write_bytes(0, head);
                return start.add(head + whole).write_bytes(0, size - head - whole);
            }
        }
    }
    // SAFETY: as the caller promises.
    unsafe { start.write_bytes(0, size) };
}

/// A block for the layout. `old` is the address and the size of one that it replaces.
///
/// # Safety
///
/// `old` is live, and has the same alignment.
#[inline]
unsafe fn obtain<R: OnRefusal>(
    size: usize,
    align: usize,
    old: Option<(usize, usize)>,
) -> Option<Served> {
    let own = thread::own();
    let result = match class_for(size, align) {
        Some(class) => HEAP
            .allocate_small(own, class)
            .map(|addr| Served::New(Block::new(Addr::new(addr), size))),
        // SAFETY: as the caller promises.
        None => unsafe { obtain_large(own, size, align, old) },
    };
    let served = result.inspect_err(|&refusal| R::refused(size, refusal)).ok();
    upkeep::after_slow_call();
    served
}

/// # Safety
///
/// As for `obtain`.
#[inline(never)]
unsafe fn obtain_large(
    own: Option<Owned<'static>>,
    size: usize,
    align: usize,
    old: Option<(usize, usize)>,
) -> Result<Served, Refusal> {
    if let (Some(own), None) = (own, old)
        && let Some(addr) = HEAP.reuse_large(own, size, align)
    {
        return Ok(Served::New(Block::new(Addr::new(addr), size)));
    }
    let has_grown = old.is_some_and(|(_, old_size)| size > old_size);
    let growing =
        if old.is_some() { has_grown && size >= GROWING_FROM } else { size >= ALONE_FROM };
    if growing {
        upkeep::note_block_apart();
    }
    let held = HEAP.limited().held();
    let dense = HEAP.allows_dense(size) && (old.is_some() || density::expects_dense(size, held));
    let request = Request::new(size).with_align(align).with_dense(dense).with_growing(growing);
    let replaced = old.filter(|&(_, old_size)| class_for(old_size, align).is_none());
    // SAFETY: the caller vouches for the block, and its layout is a large one.
    let served = unsafe { HEAP.allocate_large(own, request, next_colour(size, align), replaced) }?;
    if let (Served::New(block), None) = (&served, old) {
        density::record(*block, dense, HEAP.limited().held().saturating_sub(held));
    }
    Ok(served)
}

/// Blocks that all started on a page would fight over the same few cache lines when a program
/// walks them side by side, as it does with columns.
fn next_colour(size: usize, align: usize) -> usize {
    std::thread_local!(static LAST: Cell<usize> = const { Cell::new(0) });
    LAST.set((LAST.get() + COLOUR_STEP) % UNIT);
    let colour = match size {
        ALONE_FROM.. => 0,
        // In small segments, round sizes with one more unit would leave much of each unused.
        COLOURED_FROM.. if !os_pages::is_address_space_capped() => LAST.get(),
        _ => LAST.get() % (size.wrapping_neg() % UNIT + 1),
    };
    colour & !(align.max(CACHE_LINE) - 1)
}
