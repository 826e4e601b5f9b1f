//! The layers over a backend of your own: here, the space in a file, which they never read.

use millpond::layer::{Buffered, Limited, Locked, Pool, Retry, Tracking};
use millpond::source::{Addr, AllocError, Block, Request, Source, SourceMut};
use std::time::Duration;

const EXTENT: usize = 1 << 20;

/// The memory space: offsets in a spill file.
enum SpillFile {}

/// Hands out extents at the end of the file. A real one would punch a hole for each release.
#[derive(Default)]
struct Extents {
    end: usize,
}

// SAFETY: each block is a new, aligned range of the granted size, and nothing here unwinds.
unsafe impl SourceMut for Extents {
    type Space = SpillFile;

    fn quantum(&self) -> usize {
        EXTENT
    }

    fn allocate(&mut self, request: Request) -> Result<Block<SpillFile>, AllocError> {
        let place = || {
            let start = self.end.checked_next_multiple_of(request.align().max(EXTENT))?;
            let size = request.size().max(1).checked_next_multiple_of(EXTENT)?;
            Some((start, start.checked_add(size)?))
        };
        let (start, end) = place().ok_or(AllocError::Exhausted { requested: request.size() })?;
        self.end = end;
        Ok(Block::zeroed(Addr::new(start), end - start))
    }

    unsafe fn release(&mut self, block: Block<SpillFile>) {
        println!("the backend takes back {block:?}");
    }
}

fn main() -> Result<(), AllocError> {
    let capped = Limited::new(Locked::new(Extents::default()), Some(8 * EXTENT));
    let pooled = Pool::new(Buffered::new(capped, 512), "spill", EXTENT);
    let space = Tracking::new(Retry::new(pooled, Duration::from_secs(5)));
    space.tracker().start();

    // Six writers want 18 MiB between them, so they take turns within the 8.
    std::thread::scope(|scope| {
        let write = || {
            let run = space.allocate(Request::new(3 * EXTENT - 100))?;
            std::thread::sleep(Duration::from_millis(20));
            // SAFETY: the block is live, and is not used again.
            unsafe { space.release(run) };
            Ok(())
        };
        let writers = [(); 6].map(|()| scope.spawn(write));
        writers.into_iter().try_for_each(|writer| writer.join().expect("a writer panicked"))
    })?;

    let totals = space.tracker().totals();
    println!("{} runs, at most {} bytes at once", totals.num_allocs, totals.peak_granted);
    println!("{} had to wait", space.inner().num_retries());
    println!("trim gave back {} bytes", space.trim());
    Ok(())
}
