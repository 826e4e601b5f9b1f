//! A cache of whole blocks by size class.
//!
//! # Invariants
//!
//! 1. A cached block is named by one entry, on the stack of the class that has its exact size.
//! 2. `cached` grows before a push and shrinks after a pop, so the cap is never passed.
//!
//! # Progress
//!
//! Lock-free, until a request reaches the inner source.

use super::trim_through;
use crate::records::{Arena, IdStack, Linked};
use crate::source::{Addr, AllocError, Block, Request, Source, Usage};
use crate::sys::Zeroable;
use crate::sys::sync::Ordering::Relaxed;
use crate::sys::sync::{AtomicU32, AtomicUsize, array_of, const_fn};

const CLASSES: usize = 256;
/// Sizes up to twice this many quanta each have a class. Above, each doubling has this many.
const CLASSES_PER_DOUBLING: usize = 16;

/// The smallest class that holds `quanta`, which is not zero.
fn class_of(quanta: usize) -> usize {
    let doublings = ((quanta - 1) / CLASSES_PER_DOUBLING).max(1).ilog2() as usize;
    doublings * CLASSES_PER_DOUBLING + ((quanta - 1) >> doublings)
}

fn quanta_of(class: usize) -> usize {
    let doublings = (class / CLASSES_PER_DOUBLING).saturating_sub(1);
    (class + 1 - doublings * CLASSES_PER_DOUBLING) << doublings
}

#[derive(Default)]
struct Entry {
    link: AtomicU32,
    /// One more than the block's class, or zero while the entry is unused. Only lists read it.
    listed_as: AtomicU32,
    addr: AtomicUsize,
}

// SAFETY: every field is an atomic integer.
unsafe impl Zeroable for Entry {}

impl Linked for Entry {
    fn link(&self) -> &AtomicU32 {
        &self.link
    }
}

/// The blocks of one size that a [`Pool`] has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CachedClass {
    /// The size of each block.
    pub block_size: usize,
    /// How many there are.
    pub blocks: usize,
}

/// Keeps freed blocks, up to a cap in bytes, for the next request of the same class.
///
/// Sizes are rounded up to a class: exact to 32 quanta, then by at most a sixteenth. Blocks that
/// are too large to keep are not rounded. A cap of zero passes everything through.
pub struct Pool<S: Source> {
    inner: S,
    name: &'static str,
    cap: usize,
    largest: usize,
    cached: AtomicUsize,
    entries: Arena<Entry>,
    unused: IdStack,
    classes: [IdStack; CLASSES],
}

impl<S: Source> Pool<S> {
    const_fn! {
        /// A pool that keeps at most `cap` bytes. The name is for reports.
        pub fn new(inner: S, name: &'static str, cap: usize) -> Self {
            Self {
                inner,
                name,
                cap,
                largest: cap,
                cached: AtomicUsize::new(0),
                entries: Arena::new(256),
                unused: IdStack::new(),
                classes: array_of!(IdStack::new()),
            }
        }
    }

    /// Passes blocks of more than `bytes` straight through.
    pub const fn with_largest_block(mut self, bytes: usize) -> Self {
        self.largest = if bytes < self.largest { bytes } else { self.largest };
        self
    }

    /// The source inside.
    pub const fn inner(&self) -> &S {
        &self.inner
    }

    /// The name it was given.
    pub const fn name(&self) -> &'static str {
        self.name
    }

    /// The bytes it has now.
    pub fn cached_bytes(&self) -> usize {
        // ORDERING: Relaxed, as for every use of this count. No memory is reached through it.
        self.cached.load(Relaxed)
    }

    /// What it has now, smallest class first. Exact if no other thread is using the pool.
    pub fn contents(&self) -> impl Iterator<Item = CachedClass> + use<S> {
        let mut counts = [0u32; CLASSES + 1];
        // ORDERING: Relaxed. Only a report.
        self.entries
            .iter()
            .for_each(|(_, entry)| counts[entry.listed_as.load(Relaxed) as usize] += 1);
        let quantum = self.inner.quantum();
        (0..CLASSES).filter(move |class| counts[class + 1] != 0).map(move |class| CachedClass {
            block_size: quanta_of(class) * quantum,
            blocks: counts[class + 1] as usize,
        })
    }

    /// Releases every cached block to the inner source, and returns their bytes.
    pub fn flush(&self) -> usize {
        if self.cached_bytes() == 0 {
            return 0;
        }
        let mut flushed = 0;
        for (class, stack) in self.classes.iter().enumerate() {
            for (id, entry) in stack.drain(&self.entries) {
                let block = self.unlist(id, entry, quanta_of(class) * self.inner.quantum());
                // SAFETY: the entry was ours alone, and named a block of the inner source.
                unsafe { self.inner.release(block) };
                flushed += block.size;
            }
        }
        flushed
    }

    /// The class that serves `size`, and its block size. `None` if such blocks are not kept.
    #[inline]
    fn class_for(&self, size: usize) -> Option<(usize, usize)> {
        if size > self.largest {
            return None;
        }
        let shift = self.inner.quantum().trailing_zeros();
        let class = class_of(self.inner.granted_size(size)? >> shift);
        let rounded = (class < CLASSES).then(|| quanta_of(class))?.checked_mul(1 << shift)?;
        let keeps = rounded <= self.largest && self.inner.granted_size(rounded) == Some(rounded);
        keeps.then_some((class, rounded))
    }

    /// Turns an entry that was taken off a class's stack into its block.
    fn unlist(&self, id: u32, entry: &Entry, size: usize) -> Block<S::Space> {
        // ORDERING: Relaxed. The stacks order all access to an entry.
        let addr = Addr::new(entry.addr.load(Relaxed));
        entry.listed_as.store(0, Relaxed);
        self.unused.push(id, entry);
        self.cached.fetch_sub(size, Relaxed);
        Block::new(addr, size)
    }

    fn keep(&self, block: Block<S::Space>) -> Option<()> {
        let (class, size) = self.class_for(block.size)?;
        let added = |cached: usize| cached.checked_add(size).filter(|&sum| sum <= self.cap);
        self.cached.fetch_update(Relaxed, Relaxed, added).ok()?;
        let entry = self.unused.pop(&self.entries).or_else(|| self.entries.add(&self.inner).ok());
        let Some((id, entry)) = entry else {
            self.cached.fetch_sub(size, Relaxed);
            return None;
        };
        // ORDERING: Relaxed. The push publishes both.
        entry.addr.store(block.addr.get(), Relaxed);
        entry.listed_as.store(class as u32 + 1, Relaxed);
        self.classes[class].push(id, entry);
        Some(())
    }

    fn rounded(&self, request: Request) -> Request {
        self.class_for(request.size()).map_or(request, |(_, size)| request.with_size(size))
    }
}

// SAFETY: a block is either fresh from the inner source, or a released one of the same class and
// so the same size. A cached block serves only alignments that the quantum covers.
unsafe impl<S: Source> Source for Pool<S> {
    type Space = S::Space;

    #[inline]
    fn quantum(&self) -> usize {
        self.inner.quantum()
    }

    #[inline]
    fn granted_size(&self, size: usize) -> Option<usize> {
        self.class_for(size).map(|(_, size)| size).or_else(|| self.inner.granted_size(size))
    }

    fn allocate(&self, mut request: Request) -> Result<Block<S::Space>, AllocError> {
        if let Some((class, size)) = self.class_for(request.size()) {
            if request.align() <= self.quantum()
                && let Some((id, entry)) = self.classes[class].pop(&self.entries)
            {
                return Ok(self.unlist(id, entry, size));
            }
            request = request.with_size(size);
        }
        match self.inner.allocate(request) {
            Err(error) if error.is_temporary() && self.flush() != 0 => self.inner.allocate(request),
            result => result,
        }
    }

    unsafe fn release(&self, block: Block<S::Space>) {
        if self.keep(block).is_none() {
            // SAFETY: every live block of this source is one of the inner source.
            unsafe { self.inner.release(block) };
        }
    }

    unsafe fn resize(
        &self,
        block: Block<S::Space>,
        request: Request,
    ) -> Result<Block<S::Space>, AllocError> {
        if self.granted_size(request.size()) == Some(block.size) {
            return Ok(Block::new(block.addr, block.size));
        }
        // SAFETY: every live block of this source is one of the inner source.
        unsafe { self.inner.resize(block, self.rounded(request)) }
    }

    fn trim(&self) -> usize {
        trim_through(&self.inner, || self.flush())
    }

    fn usage(&self) -> Usage {
        let inner = self.inner.usage();
        Usage { cached: inner.cached + self.cached_bytes(), ..inner }
    }

    fn charge_records(&self, bytes: usize) -> Result<(), AllocError> {
        self.inner.charge_records(bytes)
    }

    fn refund_records(&self, bytes: usize) {
        self.inner.refund_records(bytes);
    }
}

impl<S: Source> Drop for Pool<S> {
    fn drop(&mut self) {
        self.flush();
        self.inner.refund_records(self.entries.bytes());
    }
}
