//! The feature `checked`: stops the program at a misuse, before the heap acts on it.
//!
//! A table has the layout of each live block. Each free small block starts with a *seal*, where
//! other allocators keep their free list, and the seal is checked when the block is next handed
//! out. The heap's own lists are apart from the blocks, so only the seal can be overwritten.

use super::calls::{Calls, Contents};
use crate::host::geometry::class_for;
use crate::host::heap::seal::{seal, seal_of};
use crate::host::{HEAP, is_bypassed};
use crate::records::ShardedMap;
use crate::sys::sync::AtomicUsize;
use crate::sys::sync::Ordering::Relaxed;
use crate::sys::{Zeroable, abort_with};
use core::alloc::Layout;
use core::{fmt, ptr};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Shape {
    size: usize,
    align: usize,
}

// SAFETY: every field is an integer.
unsafe impl Zeroable for Shape {}

impl From<Layout> for Shape {
    fn from(layout: Layout) -> Self {
        Self { size: layout.size(), align: layout.align() }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "size {} and alignment {}", self.size, self.align)
    }
}

pub(super) static LIVE: ShardedMap<Shape> = ShardedMap::new();
/// By a hash of the address: blocks that were freed, and whose memory may have left the heap.
// ORDERING: Relaxed throughout. It only chooses between two messages.
static FREED: [AtomicUsize; 1021] = [const { AtomicUsize::new(0) }; _];

fn has_seal(layout: Layout) -> bool {
    !is_bypassed() && class_for(layout.size(), layout.align()).is_some()
}

pub(crate) struct Checked<C>(C);

// SAFETY: blocks come from `C`, and go back to it only once the table has vouched for them.
unsafe impl<C: Calls> Calls for Checked<C> {
    fn allocate(layout: Layout, contents: Contents) -> *mut u8 {
        let is_sealed = has_seal(layout);
        let block = C::allocate(layout, if is_sealed { Contents::Any } else { contents });
        if block.is_null() {
            return block;
        }
        if is_sealed {
            // SAFETY: the block is ours, has the layout's bytes and at least eight, and was sealed.
            unsafe {
                let found = block.cast::<u64>().read();
                if found != seal_of(block.addr()) {
                    abort_with(format_args!(
                        "overwritten free list: the free block at {block:p} starts with \
                         {found:#018x}; it was written after its free, or the block before it \
                         overflowed"
                    ));
                }
                block.write_bytes(0, if contents == Contents::Zeroed { layout.size() } else { 0 });
            }
        }
        if !LIVE.lock(block.addr()).insert(block.addr(), layout.into()) {
            // SAFETY: the block is new, and nobody has seen it.
            unsafe { give_back::<C>(block, layout) };
            return ptr::null_mut();
        }
        block
    }

    unsafe fn release(block: *mut u8, layout: Layout) {
        retire(block, layout.into());
        // SAFETY: the table had it as live, with this layout.
        unsafe { give_back::<C>(block, layout) };
    }

    unsafe fn resize(block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        let (size, align) = (layout.size(), layout.align());
        retire(block, layout.into());
        if class_for(size, align) != class_for(new_size, align) && !is_bypassed() {
            enter(block, layout.into());
            // SAFETY: the table had the block as live. Done here, so that both seals are seen to.
            return unsafe { Self::resize_by_copy(block, layout, new_size) };
        }
        // A move cannot be undone, so there has to be room wherever the block lands.
        let moved = match has_seal(layout) || LIVE.each().all(|mut live| live.make_room()) {
            // SAFETY: the table had the block as live, with this layout.
            true => unsafe { C::resize(block, layout, new_size) },
            false => ptr::null_mut(),
        };
        let (live, size) = if moved.is_null() { (block, size) } else { (moved, new_size) };
        enter(live, Shape { size, align });
        moved
    }
}

/// # Safety
///
/// `block` is a live one of `C`, has this layout, and is not used again.
unsafe fn give_back<C: Calls>(block: *mut u8, layout: Layout) {
    FREED[block.addr() % FREED.len()].store(block.addr(), Relaxed);
    // SAFETY: as the caller promises.
    unsafe {
        if has_seal(layout) {
            seal(block.addr());
        }
        C::release(block, layout);
    }
}

/// Puts a live block in the table, or stops the program.
fn enter(block: *mut u8, shape: Shape) {
    if !LIVE.lock(block.addr()).insert(block.addr(), shape) {
        abort_with(format_args!("the OS has no memory left for the table of checked blocks"));
    }
}

/// Takes a block out of the table, or stops the program.
fn retire(block: *mut u8, shape: Shape) {
    let found = LIVE.lock(block.addr()).remove(block.addr());
    match found {
        Some(found) if found == shape => {}
        Some(found) => abort_with(format_args!(
            "wrong layout: the block at {block:p} has {found}, but was freed with {shape}"
        )),
        None => stop_at_stranger(block, format_args!(", of {shape},")),
    }
}

/// The layout of a live block, for C's `free`. Stops the program at any other pointer.
#[cfg(target_os = "linux")]
pub(crate) fn layout_of(block: *mut u8) -> Layout {
    let found = LIVE.lock(block.addr()).get(block.addr());
    let layout = found.and_then(|shape| Layout::from_size_align(shape.size, shape.align).ok());
    layout.unwrap_or_else(|| stop_at_stranger(block, format_args!("")))
}

#[cold]
fn stop_at_stranger(block: *mut u8, described: fmt::Arguments<'_>) -> ! {
    let addr = block.addr();
    let is_around = |&(start, live): &(usize, Shape)| addr.wrapping_sub(start) < live.size;
    if let Some((start, _)) = LIVE.each().find_map(|live| live.iter().find(is_around)) {
        abort_with(format_args!(
            "foreign pointer: {block:p} is {} bytes into the block at {start:#x}",
            addr - start
        ));
    }
    let was_ours = addr != 0 && FREED[addr % FREED.len()].load(Relaxed) == addr;
    if was_ours || (addr.is_multiple_of(8) && HEAP.shards().covers(addr)) {
        abort_with(format_args!("double free: the block at {block:p}{described} is not live"));
    }
    abort_with(format_args!("foreign pointer: {block:p} is not a block of this heap"));
}
