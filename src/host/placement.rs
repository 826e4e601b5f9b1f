//! Where a large block goes: its colour, its kind of pages, and whether it gets a segment alone.

use super::geometry::{CACHE_LINE, UNIT};
use super::heap::{LargeRequest, Owned, Served};
use super::{HEAP, density, os_pages, upkeep};
use crate::layer::Refusal;
use crate::source::{Addr, Block, Host, Request};
use core::alloc::Layout;
use core::cell::Cell;

/// A block that has been grown to this size gets a segment of its own, which can be remapped.
const GROWING_FROM: usize = 1 << 20;
/// So does any block of this size.
const ALONE_FROM: usize = 32 << 20;
/// From this size a colour may cost one more unit. A smaller block's uses only its slack.
const COLOURED_FROM: usize = 32 << 10;

#[inline(never)]
pub(super) fn allocate_large(
    own: Option<Owned<'_>>,
    layout: Layout,
) -> Result<Block<Host>, Refusal> {
    let size = layout.size();
    if let Some(block) = reuse(own, layout) {
        return Ok(block);
    }
    // The bytes held when the heap had to grow, and whether it did so with huge pages.
    let growth = Cell::new(None);
    let is_dense = || {
        let held = HEAP.limited().held();
        let is_dense = is_dense_growth(size >= ALONE_FROM) && density::expects_dense(size, held);
        growth.set(Some((held, is_dense)));
        is_dense
    };
    let block = HEAP.allocate_large(own, request_for(layout, size >= ALONE_FROM, &is_dense))?;
    if let Some((held, was_dense)) = growth.get() {
        density::record(block, was_dense, HEAP.limited().held().saturating_sub(held));
    }
    Ok(block)
}

/// A block for a small one that has outgrown the slabs.
#[inline(never)]
pub(super) fn allocate_grown(
    own: Option<Owned<'_>>,
    layout: Layout,
) -> Result<Block<Host>, Refusal> {
    let is_alone = layout.size() >= GROWING_FROM;
    HEAP.allocate_large(own, request_for(layout, is_alone, &|| is_dense_growth(is_alone)))
}

/// # Safety
///
/// `addr` is a live large block of `old_size` bytes and the same alignment, not in use meanwhile.
#[inline(never)]
pub(super) unsafe fn replace_large(
    own: Option<Owned<'_>>,
    addr: usize,
    old_size: usize,
    layout: Layout,
) -> Result<Served, Refusal> {
    let size = layout.size();
    let is_alone = size > old_size && size >= GROWING_FROM;
    let is_dense = || is_dense_growth(is_alone);
    let request = request_for(layout, is_alone, &is_dense);
    // What is left would pin a segment or a huge page. Copying it is cheap, and frees the old place
    // whole for the next block of that size.
    if old_size >= GROWING_FROM
        && size <= (old_size / 8).min(2 * GROWING_FROM)
        && let Some(block) = HEAP.try_new_large(own, request)
    {
        return Ok(Served::New(block));
    }
    // SAFETY: as the caller promises.
    unsafe { HEAP.replace_large(own, addr, request) }
}

/// Keeps the large path out of the line of the small one.
///
/// # Safety
///
/// `addr` is a live large block, and is not used again.
#[inline(never)]
pub(super) unsafe fn release_large(own: Option<Owned<'_>>, addr: usize) {
    // SAFETY: as the caller promises.
    unsafe { HEAP.release_large(own, addr) }
}

#[inline]
fn reuse(own: Option<Owned<'_>>, layout: Layout) -> Option<Block<Host>> {
    let addr = HEAP.reuse_large(own?, layout.size(), layout.align())?;
    Some(Block::new(Addr::new(addr), layout.size()))
}

#[inline]
fn request_for(layout: Layout, is_alone: bool, is_dense: &dyn Fn() -> bool) -> LargeRequest<'_> {
    let request = Request::new(layout.size()).with_align(layout.align()).with_growing(is_alone);
    LargeRequest { request, padding: padding_for(layout.size()), is_dense }
}

/// Whether huge pages are allowed. Called when the heap may have to grow for a block.
fn is_dense_growth(is_alone: bool) -> bool {
    if is_alone {
        upkeep::note_block_apart();
    }
    HEAP.allows_dense()
}

#[inline]
fn padding_for(size: usize) -> usize {
    // In small segments, round sizes with one more unit would leave much of each unused.
    let is_padded =
        (COLOURED_FROM..ALONE_FROM).contains(&size) && !os_pages::is_address_space_capped();
    if is_padded { UNIT / 4 - CACHE_LINE } else { 0 }
}
