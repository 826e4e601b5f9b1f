//! The switch and the lock around the books.
//!
//! # Invariants
//!
//! 1. A block is entered after it is granted and taken out before it is freed, so an address that
//!    goes from one thread to another is never in the books twice.
//! 2. Nothing calls the global allocator under the lock, since that may be what is tracked.
//!
//! # Progress
//!
//! Blocking. One lock is what makes the peak and the order of events exact.

use super::books::{Books, Event, TrackedBlock, TrackedTotals};
use crate::sys::Locked;
use crate::sys::Table;
use crate::sys::sync::Ordering::Relaxed;
use crate::sys::sync::{AtomicBool, const_fn};
use core::fmt;
use std::io::{self, BufWriter, Write};

/// Records each block's id and sizes, exact totals, and a log of events, while it is on.
///
/// Blocks from before [`start`](Self::start) are not known, and their frees are passed over. Its
/// tables are outside any limit.
pub struct Tracker {
    state: Locked<State>,
    /// Changed under the lock.
    // ORDERING: Relaxed throughout. Whoever frees a tracked block comes after its entry, which
    // came after the switch, through the lock.
    is_on: AtomicBool,
    /// Called under the lock, before the tracker goes on and after it goes off.
    on_switch: fn(bool),
}

struct State {
    books: Books,
    /// How often the books were started anew.
    starts: u64,
}

impl Tracker {
    const_fn! {
        pub(crate) fn new(on_switch: fn(bool)) -> Self {
            let state = Locked::new(State { books: Books::new(), starts: 0 });
            Self { state, is_on: AtomicBool::new(false), on_switch }
        }
    }

    /// Forgets what was recorded, and records from now on.
    pub fn start(&self) {
        let mut state = self.state.lock();
        *state = State { books: Books::with_log(), starts: state.starts + 1 };
        if !self.is_on() {
            (self.on_switch)(true);
            self.is_on.store(true, Relaxed);
        }
    }

    /// Stops recording. What was recorded can still be read, and no longer changes.
    pub fn stop(&self) {
        let _state = self.state.lock();
        if self.is_on.swap(false, Relaxed) {
            (self.on_switch)(false);
        }
    }

    /// Whether it is recording.
    #[inline]
    pub fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    /// The totals and peaks since the start.
    pub fn totals(&self) -> TrackedTotals {
        self.state.lock().books.totals
    }

    /// The live block that starts at `address`, if it is a tracked one.
    pub fn block(&self, address: usize) -> Option<TrackedBlock> {
        self.state.lock().books.live.get(address)
    }

    /// The live blocks, oldest first. Fails only if the OS has no memory for a copy of them.
    pub fn blocks(&self) -> io::Result<Vec<TrackedBlock>> {
        let live = self.state.lock().books.live.try_clone();
        let live = live.ok_or(io::ErrorKind::OutOfMemory)?;
        let mut blocks = Vec::new();
        blocks.try_reserve_exact(live.len())?;
        blocks.extend(live.iter().map(|(_, block)| block));
        blocks.sort_unstable_by_key(|block| block.id);
        Ok(blocks)
    }

    /// Writes the log as lines of `a ID BYTES` and `f ID`, which the `replay` example reads.
    /// A comment says if anything was dropped.
    pub fn write_trace(&self, out: impl Write) -> io::Result<()> {
        let state = self.state.lock();
        let (totals, mut events) = (state.books.totals, Table::zeroed(state.books.events().len()));
        events.iter_mut().for_each(|copy| copy.copy_from_slice(state.books.events()));
        drop(state);
        let events: Table<Event> = events.ok_or(io::ErrorKind::OutOfMemory)?;

        let mut out = BufWriter::new(out);
        writeln!(out, "# millpond trace: `a ID BYTES` allocates, and `f ID` frees")?;
        if totals.dropped_events != 0 {
            writeln!(out, "# the log was full, and dropped the last {}", totals.dropped_events)?;
        }
        if totals.dropped_blocks != 0 {
            writeln!(out, "# the table was full, and dropped {} blocks", totals.dropped_blocks)?;
        }
        for &Event { id, bytes } in events.iter() {
            match bytes {
                Event::FREE => writeln!(out, "f {id}")?,
                _ => writeln!(out, "a {id} {bytes}")?,
            }
        }
        out.flush()
    }

    #[inline]
    fn update<R>(&self, change: impl FnOnce(&mut State) -> R) -> Option<R> {
        let mut state = self.is_on().then(|| self.state.lock())?;
        self.is_on().then(|| change(&mut state))
    }

    /// Call after a block is granted.
    #[inline]
    pub(crate) fn note_grant(&self, address: usize, requested: usize, granted: usize) {
        self.update(|state| state.books.add(address, requested, granted));
    }

    /// Call before a block is freed.
    #[inline]
    pub(crate) fn note_release(&self, address: usize) {
        self.update(|State { books, .. }| {
            books.live.remove(address).map(|it| books.count_free(it))
        });
    }

    /// Call before a resize, which may free the block's address.
    pub(crate) fn begin_resize(&self, address: usize) -> Resize<'_> {
        let lifted = self.update(|state| Some((state.starts, state.books.live.remove(address)?)));
        Resize { tracker: self, lifted: lifted.flatten() }
    }

    pub(crate) fn lock_for_fork(&self) {
        self.state.lock_for_fork();
    }

    pub(crate) fn unlock_after_fork(&self) {
        self.state.unlock_after_fork();
    }
}

/// A block that is out of the books while it is resized.
#[must_use]
pub(crate) struct Resize<'a> {
    tracker: &'a Tracker,
    lifted: Option<(u64, TrackedBlock)>,
}

impl Resize<'_> {
    /// `resized` is the new address, requested size and granted size, unless the resize failed.
    pub(crate) fn finish(self, resized: Option<(usize, usize, usize)>) {
        self.tracker.update(|State { books, starts }| {
            if let Some((_, old)) = self.lifted.filter(|(lifted_in, _)| lifted_in == starts)
                && (resized.is_some() || !books.live.insert(old.address, old))
            {
                books.count_free(old);
            }
            resized.inspect(|&(address, asked, granted)| books.add(address, asked, granted));
        });
    }
}

impl fmt::Debug for Tracker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (is_on, totals) = (self.is_on(), self.totals());
        f.debug_struct("Tracker").field("is_on", &is_on).field("totals", &totals).finish()
    }
}
