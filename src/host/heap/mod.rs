//! The host heap as a value, with no statics and no thread-locals, so that loom can model it.
//!
//! Small blocks go from a thread's [`Cache`] to slabs that all threads share, and slabs and large
//! blocks come from the stack of layers. Nothing here reads or writes a block.

mod bins;
mod cache;
mod class;
mod counters;
mod large;
mod owners;
mod page_map;
mod recent;
mod reclaim;
mod slab;
mod slabs;
mod small;
mod spares;

pub(crate) use cache::{Cache, Owned};
pub(crate) use class::Class;
pub(crate) use counters::ClassUse;
pub(crate) use large::Served;
pub(crate) use reclaim::Victims;

use super::geometry::{POOL_BYTES, POOL_LARGEST, UNIT};
use crate::layer::{Buffered, Limited, Locked, Pool, Retry};
use crate::source::{AllocError, Host, Source};
use crate::sys::sync::Ordering::Relaxed;
use crate::sys::sync::{AtomicUsize, const_fn};
use core::time::Duration;
use counters::Counters;
use owners::Caches;
use slabs::Slabs;

type Layers<B> = Retry<Pool<Buffered<Limited<B>>>>;

pub(crate) struct Heap<B: Source<Space = Host>> {
    layers: Layers<B>,
    slabs: Slabs,
    caches: Caches,
    counters: Counters,
    /// Held by the one thief.
    reclaiming: Locked<()>,
    /// Slabs are asked for as dense memory once this many bytes are held.
    dense_from: AtomicUsize,
}

impl<B: Source<Space = Host>> Heap<B> {
    const_fn! {
        /// `segment_size` is for [`Buffered`], and `others_could_free` for [`Retry`].
        pub(crate) fn new(
            backend: Limited<B>,
            segment_size: fn(usize, usize) -> usize,
            others_could_free: fn() -> bool,
        ) -> Self {
            let buffered = Buffered::new(backend, UNIT).with_segment_size(segment_size);
            let pool = Pool::new(buffered, "large blocks", POOL_BYTES).with_largest_block(POOL_LARGEST);
            Self {
                layers: Retry::new(pool, Duration::ZERO).with_others_could_free(others_could_free),
                slabs: Slabs::new(),
                caches: Caches::new(),
                counters: Counters::new(),
                reclaiming: Locked::new(()),
                dense_from: AtomicUsize::new(usize::MAX),
            }
        }
    }

    pub(crate) fn retry(&self) -> &Layers<B> {
        &self.layers
    }

    pub(crate) fn pool(&self) -> &Pool<Buffered<Limited<B>>> {
        self.layers.inner()
    }

    pub(crate) fn buffered(&self) -> &Buffered<Limited<B>> {
        self.pool().inner()
    }

    pub(crate) fn limited(&self) -> &Limited<B> {
        self.buffered().inner()
    }

    pub(crate) fn set_dense_from(&self, held: usize) {
        // ORDERING: Relaxed. A setting.
        self.dense_from.store(held, Relaxed);
    }

    /// Whether the heap, with `size` more bytes, is large enough for huge pages.
    pub(crate) fn allows_dense(&self, size: usize) -> bool {
        // ORDERING: Relaxed. A setting.
        self.limited().held().saturating_add(size) > self.dense_from.load(Relaxed)
    }

    /// Records do not come from the buffer, so free memory that it keeps can crowd them out.
    fn with_room_for_records<T>(
        &self,
        add: impl Fn() -> Result<T, AllocError>,
    ) -> Result<T, AllocError> {
        let after_giving_back = |bytes| {
            self.buffered().give_back(bytes);
            add()
        };
        add().or_else(|_| after_giving_back(POOL_BYTES)).or_else(|_| after_giving_back(usize::MAX))
    }

    /// Takes every lock, in the order in which the heap nests them.
    pub(crate) fn lock_for_fork(&self) {
        self.reclaiming.lock_for_fork();
        self.buffered().lock_for_fork();
    }

    pub(crate) fn unlock_after_fork(&self) {
        self.buffered().unlock_after_fork();
        self.reclaiming.unlock_after_fork();
    }
}
