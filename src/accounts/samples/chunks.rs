//! Pages for the profiler's own blocks, which go back to the OS once they are empty.
//!
//! The system allocator would keep them, for each thread that has read a profile.
//!
//! # Invariants
//!
//! 1. A chunk has blocks of one power of two. Its first block is its header.
//! 2. A chunk is on its size's list exactly while it has a free block.
//! 3. Headers and free blocks are touched only under `OPEN`, under which no other lock is taken.
//!
//! # Progress
//!
//! Blocking. Only readers of a profile meet here.

use crate::sys::{Locked, memory};
use core::alloc::Layout;
use core::ptr::{self, NonNull};

const CHUNK: usize = 64 << 10;
const SMALLEST: usize = 32;
/// A larger block is a mapping of its own. No page is smaller, so every block is aligned to its size.
const LARGEST: usize = 4 << 10;

/// For each size, the address of the first chunk with a free block, or zero.
pub(super) static OPEN: Locked<[usize; LARGEST.ilog2() as usize + 1]> = Locked::new([0; _]);

/// All zero in a new chunk.
struct Header {
    next: usize,
    /// The block that was freed last, which holds the address of the one before. Or zero.
    freed: usize,
    /// How many blocks have ever been handed out.
    cut: usize,
    live: usize,
}

const _: () = assert!(size_of::<Header>() <= SMALLEST);

impl Header {
    /// # Safety
    ///
    /// `chunk` is mapped, and the caller holds `OPEN` and no other reference to this header.
    unsafe fn at<'a>(chunk: usize) -> &'a mut Self {
        // SAFETY: as the caller promises.
        unsafe { &mut *ptr::with_exposed_provenance_mut(chunk) }
    }

    fn is_full(&self, size: usize) -> bool {
        self.live == CHUNK / size - 1
    }
}

fn block_size(layout: Layout) -> Option<usize> {
    let size = layout.size().max(layout.align()).max(SMALLEST);
    (size <= LARGEST).then(|| size.next_power_of_two())
}

fn whole_pages(size: usize) -> usize {
    size.max(1).next_multiple_of(memory::page_size())
}

fn map(size: usize) -> Option<usize> {
    Some(memory::map_records(whole_pages(size))?.expose_provenance().get())
}

/// # Safety
///
/// `map` gave `start` for this size, and nothing there is used again.
unsafe fn unmap(start: usize, size: usize) {
    if let Some(start) = NonNull::new(ptr::with_exposed_provenance_mut(start)) {
        // SAFETY: as the caller promises.
        unsafe { memory::unmap(start, whole_pages(size)) };
    }
}

/// The addresses of a block and of its chunk. `None` if the OS refuses, or a page is too little
/// alignment.
pub(crate) fn take_zeroed(layout: Layout) -> Option<(usize, usize)> {
    let Some(size) = block_size(layout) else {
        let start = (layout.align() <= memory::page_size()).then(|| map(layout.size()))??;
        return Some((start, start));
    };
    let first = &mut OPEN.lock()[size.ilog2() as usize];
    if *first == 0 {
        *first = map(CHUNK)?;
    }
    let chunk = *first;
    // SAFETY: a listed chunk is mapped, and `OPEN` is held. It has a freed block, which is nobody's
    // and holds an address, or else one that has yet to be cut and so is zero.
    unsafe {
        let header = Header::at(chunk);
        let mut block = header.freed;
        if block == 0 {
            header.cut += 1;
            block = chunk + header.cut * size;
        } else {
            header.freed = ptr::with_exposed_provenance::<usize>(block).read();
            ptr::with_exposed_provenance_mut::<u8>(block).write_bytes(0, size);
        }
        header.live += 1;
        if header.is_full(size) {
            *first = header.next;
        }
        Some((block, chunk))
    }
}

/// Returns whether that leaves a chunk for [`unmap_empty`].
///
/// # Safety
///
/// [`take_zeroed`] gave the two addresses for this layout, and the block is not used again.
pub(crate) unsafe fn give_back(block: usize, chunk: usize, layout: Layout) -> bool {
    let Some(size) = block_size(layout) else {
        // SAFETY: a block of this size is its own mapping.
        unsafe { unmap(block, layout.size()) };
        return false;
    };
    let first = &mut OPEN.lock()[size.ilog2() as usize];
    // SAFETY: a chunk with a live block is mapped, `OPEN` is held, and the block is given up.
    unsafe {
        let header = Header::at(chunk);
        if header.is_full(size) {
            (header.next, *first) = (*first, chunk);
        }
        ptr::with_exposed_provenance_mut::<usize>(block).write(header.freed);
        (header.freed, header.live) = (block, header.live - 1);
        header.live == 0
    }
}

pub(crate) fn unmap_empty() {
    for mut link in OPEN.lock().iter_mut() {
        while *link != 0 {
            let chunk = *link;
            // SAFETY: a listed chunk is mapped, `OPEN` is held, and no chunk is listed twice.
            let header = unsafe { Header::at(chunk) };
            if header.live == 0 {
                *link = header.next;
                // SAFETY: it has no block in use, and is off the list.
                unsafe { unmap(chunk, CHUNK) };
            } else {
                link = &mut header.next;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_zeroed_aligned_and_apart_and_every_chunk_goes_back() {
        let (mut rng, mut live) = (fastrand::Rng::with_seed(1), Vec::new());
        let bytes_of = |block: usize, layout: Layout| {
            // SAFETY: the test has the block, and one slice of it at a time.
            unsafe {
                &mut *ptr::slice_from_raw_parts_mut(
                    ptr::with_exposed_provenance_mut::<u8>(block),
                    layout.size(),
                )
            }
        };
        for takes_in_100 in [80, 30, 70, 0] {
            for _ in 0..4000 {
                if rng.u32(..100) < takes_in_100 {
                    let most = 1 << rng.u32(..14);
                    let layout =
                        Layout::from_size_align(rng.usize(..most), 1 << rng.u32(..13)).unwrap();
                    let ((block, chunk), fill) = (take_zeroed(layout).unwrap(), rng.u8(1..));
                    assert!(block.is_multiple_of(layout.align()));
                    assert!(bytes_of(block, layout).iter().all(|&byte| byte == 0));
                    bytes_of(block, layout).fill(fill);
                    live.push((block, chunk, layout, fill));
                } else if !live.is_empty() {
                    let (block, chunk, layout, fill) = live.swap_remove(rng.usize(..live.len()));
                    assert!(bytes_of(block, layout).iter().all(|&byte| byte == fill));
                    // SAFETY: it was taken above, and has left the list.
                    unsafe { give_back(block, chunk, layout) };
                }
            }
            unmap_empty();
        }
        assert!(live.is_empty() && OPEN.lock().iter().all(|&first| first == 0));
    }
}
