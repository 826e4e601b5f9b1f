//! Deciding which large blocks get huge pages.
//!
//! A huge page makes a written buffer several times cheaper, and a barely touched one cost 2 MiB.
//! Nobody knows in advance which a block is, and a huge page hides the answer afterwards. So a
//! block with small pages is kept as a sample. If the program fills it, later blocks get a credit
//! of huge pages, and when that is spent another sample is taken.
//!
//! Every atomic here is Relaxed. Threads that race can only misjudge a sample.

use crate::source::{Block, Host};
use crate::sys::memory;
use crate::sys::sync::AtomicUsize;
use crate::sys::sync::Ordering::Relaxed;

/// From this size a block always gets huge pages: one that is touched once wastes an eighth.
const ALWAYS_DENSE: usize = 16 << 20;
const SMALLEST_SAMPLE: usize = 32 << 10;
/// Bytes of credit for each byte of a sample that was filled.
const CREDIT_PER_BYTE: usize = 512;
/// With the bytes held, this bounds the credit, and so what a wrong guess can waste.
const MOST_CREDIT: usize = 32 << 20;

static CREDIT: AtomicUsize = AtomicUsize::new(0);
static SAMPLE_START: AtomicUsize = AtomicUsize::new(0);
static SAMPLE_SIZE: AtomicUsize = AtomicUsize::new(0);

/// Whether a new block of `size` bytes is likely to be filled.
pub(super) fn expects_dense(size: usize, held: usize) -> bool {
    if size >= ALWAYS_DENSE || CREDIT.load(Relaxed) != 0 {
        return true;
    }
    if SAMPLE_SIZE.load(Relaxed) == 0 {
        return false;
    }
    let sampled = SAMPLE_SIZE.swap(0, Relaxed);
    let pages = memory::resident_pages(SAMPLE_START.load(Relaxed), sampled);
    let was_filled = pages.is_some_and(|(resident, all)| all != 0 && resident * 4 >= all * 3);
    if was_filled {
        CREDIT.store(sampled.saturating_mul(CREDIT_PER_BYTE).min(MOST_CREDIT + held), Relaxed);
    }
    was_filled
}

/// Takes note of a new block. `growth` is the memory that was committed for it.
pub(super) fn record(block: Block<Host>, was_dense: bool, growth: usize) {
    let fresh = block.size - block.dirty;
    if was_dense && growth != 0 && block.size < ALWAYS_DENSE {
        CREDIT.store(CREDIT.load(Relaxed).saturating_sub(growth), Relaxed);
    } else if !was_dense && fresh >= SMALLEST_SAMPLE {
        SAMPLE_START.store(block.addr.get() + block.dirty, Relaxed);
        SAMPLE_SIZE.store(fresh, Relaxed);
    }
}
