//! A walk by remembered frame sizes, for x86-64 Linux.
//!
//! The system's unwinder takes microseconds, which at one sample in 512 KiB is a tenth of an
//! allocation-heavy program. But a call site's frame nearly always has the same size, and the next
//! return address lies at its end. So the unwinder runs only where the chain meets an address that
//! it has not seen, as it also does after a frame whose size has changed.
//!
//! # Invariants
//!
//! Only the thread's own stack is read, from the stack pointer up. So a stale size can give a wrong
//! frame, but no bad access.

use super::{MOST_FRAMES, unwind};
use crate::sys::sync::AtomicU64;
use crate::sys::sync::Ordering::Relaxed;
use core::arch::asm;
use core::cell::Cell;
use core::mem::MaybeUninit;
use core::ops::Range;

const WORD: usize = 8;
const PROBES: usize = 4;
/// In place of a size: the frame is the outermost.
const OUTERMOST: u64 = 0xFFFF;

/// A return address above its frame's size in words.
// ORDERING: Relaxed throughout. Each entry is one word that stands alone.
static SIZES: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; _];

fn entries_for(address: usize) -> &'static [AtomicU64] {
    let hash = (address.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 40) % (SIZES.len() / PROBES);
    &SIZES[hash * PROBES..][..PROBES]
}

fn recall(address: usize) -> Option<u64> {
    let mut entries = entries_for(address).iter().map(|entry| entry.load(Relaxed));
    entries.find(|&entry| entry != 0 && entry >> 16 == address as u64).map(|entry| entry & 0xFFFF)
}

fn remember(address: usize, words: u64) {
    let entries = entries_for(address);
    let is_usable = |entry: &&AtomicU64| [0, address as u64].contains(&(entry.load(Relaxed) >> 16));
    let entry = entries.iter().find(is_usable).unwrap_or(&entries[address % PROBES]);
    entry.store((address as u64) << 16 | words, Relaxed);
}

/// The addresses of the stack that the thread started with. Empty if they are not known.
fn own_stack() -> Range<usize> {
    std::thread_local!(static BOUNDS: Cell<Option<(usize, usize)>> = const { Cell::new(None) });
    let (start, size) = BOUNDS.get().unwrap_or_else(|| {
        let (mut attributes, mut start, mut size) =
            (MaybeUninit::uninit(), core::ptr::null_mut(), 0);
        // SAFETY: the attributes are used only once they are initialised, and `errno` is valid.
        unsafe {
            let errno = *libc::__errno_location();
            if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0 {
                libc::pthread_attr_getstack(attributes.as_ptr(), &mut start, &mut size);
                libc::pthread_attr_destroy(attributes.as_mut_ptr());
            }
            *libc::__errno_location() = errno;
        }
        (start.addr(), size)
    });
    BOUNDS.set(Some((start, size)));
    start..start + size
}

/// Fills `frames` with the return addresses from the caller's caller on, and returns how many.
#[inline(always)]
pub(crate) fn walk(frames: &mut [usize; MOST_FRAMES]) -> usize {
    let (here, pointer): (usize, usize);
    // SAFETY: it only copies two registers.
    unsafe {
        asm!("lea {}, [rip]", "mov {}, rsp", out(reg) here, out(reg) pointer, options(nomem))
    };
    follow(here, pointer, frames).unwrap_or_else(|| learn(here, pointer, frames))
}

fn follow(mut address: usize, mut pointer: usize, frames: &mut [usize]) -> Option<usize> {
    // On a coroutine's or a signal's stack nothing says how far reads may go.
    let stack = Some(own_stack()).filter(|stack| stack.contains(&pointer))?;
    for (depth, frame) in frames.iter_mut().enumerate() {
        let words = recall(address)?;
        if words == OUTERMOST {
            return Some(depth);
        }
        pointer = Some(pointer + words as usize * WORD).filter(|&end| end <= stack.end)?;
        // SAFETY: the word is in this thread's stack, above the stack pointer, so it is mapped.
        // Assembly may read it whatever it holds.
        unsafe {
            asm!("mov {}, [{} - 8]", out(reg) address, in(reg) pointer, options(readonly, nostack))
        };
        *frame = address;
    }
    Some(frames.len())
}

/// Unwinds, and remembers the frames from the one at `here`, whose stack pointer is `pointer`.
#[inline(never)]
fn learn(here: usize, pointer: usize, frames: &mut [usize; MOST_FRAMES]) -> usize {
    let (mut last, mut skipped) = ((here, pointer), 0);
    // Room for the unwinder's own frames too, so that all that `follow` needs are learnt.
    let mut all = [0; MOST_FRAMES + 8];
    let depth = unwind(&mut all, |address, above| {
        if above <= pointer {
            skipped += 1;
            return;
        }
        let words = (above.wrapping_sub(last.1) / WORD) as u64;
        if (1..OUTERMOST).contains(&words) {
            remember(last.0, words);
        }
        last = (address, above);
    });
    if depth < all.len() && depth > skipped {
        remember(last.0, OUTERMOST);
    }
    let kept = (depth - skipped).min(MOST_FRAMES);
    frames[..kept].copy_from_slice(&all[skipped..][..kept]);
    kept
}

#[cfg(test)]
mod tests {
    use super::*;
    use core::hint::black_box;

    #[inline(never)]
    fn both_ways() -> (Option<Vec<usize>>, Vec<usize>) {
        let (here, pointer): (usize, usize);
        // SAFETY: it only copies two registers.
        unsafe { asm!("lea {}, [rip]", "mov {}, rsp", out(reg) here, out(reg) pointer) };
        let mut frames = [0; MOST_FRAMES];
        let depth = learn(here, pointer, &mut frames);
        let unwound = frames[..depth].to_vec();
        (follow(here, pointer, &mut frames).map(|depth| frames[..depth].to_vec()), unwound)
    }

    #[test]
    fn remembered_sizes_give_the_unwinders_frames() {
        #[inline(never)]
        fn nested(levels: usize) -> usize {
            if levels != 0 {
                return black_box(nested(black_box(levels - 1)));
            }
            let (followed, unwound) = both_ways();
            assert_eq!(followed.as_ref(), Some(&unwound));
            unwound.len()
        }
        let depths = std::thread::spawn(|| [0, 9].map(nested)).join().unwrap();
        assert_eq!(depths[1], depths[0] + 9);
    }
}
