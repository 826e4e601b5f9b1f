//! The driver's memory as a [`Source`].

use super::driver::{ALIGN, Code, Memory};
use super::gpu::Gpu;
use crate::source::{Addr, AllocError, Block, Paging, Request, Source};
use crate::sys::Locked;
use std::collections::BTreeSet;

/// The driver takes larger allocations from the card in multiples of this.
const DRIVER_PAGE: usize = 2 << 20;

/// The addresses that a driver hands out.
pub(crate) enum Device {}

/// How a device heap gets its memory from the driver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backing {
    /// Segments from `cuMemAlloc`, which are split into buffers.
    #[default]
    Segments,
    /// Address ranges whose pages are mapped as needed, and unmapped when memory is short.
    Mapped,
    /// One driver allocation of the exact size for each buffer, for compute-sanitizer.
    PassThrough,
}

pub(crate) struct Backend {
    gpu: &'static Gpu,
    memory: Memory,
    exact_sizes: bool,
    page_size: Option<usize>,
    /// The address of each mapped page. It can hold more than the layers know to be committed,
    /// after the driver has failed to unmap.
    mapped: Locked<BTreeSet<usize>>,
}

/// Not a `From`, whose presence under a feature would change type inference in users' code.
pub(super) fn backend_error(code: Code) -> AllocError {
    AllocError::Backend { code: code.0.cast_signed() }
}

fn refusal(code: Code, requested: usize) -> AllocError {
    if code == Code::OUT_OF_MEMORY {
        AllocError::Exhausted { requested }
    } else {
        backend_error(code)
    }
}

impl Backend {
    pub(super) fn new(gpu: &'static Gpu, memory: Memory, backing: Backing) -> Self {
        let maps = backing == Backing::Mapped && memory == Memory::Card;
        Self {
            gpu,
            memory,
            exact_sizes: backing == Backing::PassThrough,
            page_size: gpu.driver.page_size().filter(|_| maps),
            mapped: Locked::new(BTreeSet::new()),
        }
    }

    /// Unmaps what is mapped of a range, and returns how many pages that was.
    ///
    /// # Safety
    ///
    /// Nothing uses the range, queued work included.
    unsafe fn unmap(&self, start: usize, size: usize) -> usize {
        let pages: Vec<_> = self.mapped.lock().range(start..start + size).copied().collect();
        let unmap = |page: &usize| {
            // SAFETY: the page is mapped, and the caller says that it is unused.
            let result = self.gpu.call(|driver| unsafe { driver.unmap(*page, self.page_size()) });
            result.is_ok() && self.mapped.lock().remove(page)
        };
        pages.into_iter().filter(unmap).count()
    }
}

// SAFETY: each block is one driver allocation of the granted size, aligned to `ALIGN`.
unsafe impl Source for Backend {
    type Space = Device;

    fn quantum(&self) -> usize {
        if self.exact_sizes { 1 } else { ALIGN }
    }

    fn granted_size(&self, size: usize) -> Option<usize> {
        let whole_pages = !self.exact_sizes && size > DRIVER_PAGE / 2;
        size.max(1).checked_next_multiple_of(if whole_pages { DRIVER_PAGE } else { self.quantum() })
    }

    fn allocate(&self, request: Request) -> Result<Block<Device>, AllocError> {
        if request.align() > ALIGN {
            return Err(AllocError::Unsupported);
        }
        let too_large = AllocError::TooLarge { requested: request.size(), most: usize::MAX };
        let size = self.granted_size(request.size()).ok_or(too_large)?;
        let start = self.gpu.call(|driver| driver.allocate(self.memory, size));
        Ok(Block::new(Addr::new(start.map_err(|code| refusal(code, size))?), size))
    }

    unsafe fn release(&self, block: Block<Device>) {
        // A failure leaves nothing to do: the context is lost, or the process is exiting.
        // SAFETY: the block is one allocation, and the gate has waited for its queued work.
        let _ = self.gpu.call(|driver| unsafe { driver.free(self.memory, block.addr.get()) });
    }

    fn paging(&self) -> Option<&dyn Paging<Device>> {
        self.page_size.map(|_| self as &dyn Paging<Device>)
    }
}

// SAFETY: reservations are the driver's, aligned to a page. A committed page is in `mapped`, and
// is unmapped only by `purge` or `unreserve`.
unsafe impl Paging<Device> for Backend {
    fn page_size(&self) -> usize {
        self.page_size.unwrap_or(DRIVER_PAGE)
    }

    fn reserve(&self, size: usize) -> Result<Addr<Device>, AllocError> {
        let start = self.gpu.call(|driver| driver.reserve(size));
        start.map(Addr::new).map_err(|code| refusal(code, size))
    }

    unsafe fn unreserve(&self, start: Addr<Device>, size: usize, _committed: usize) {
        // SAFETY: the caller gives the reservation up.
        unsafe { self.unmap(start.get(), size) };
        if self.mapped.lock().range(start.get()..start.get() + size).next().is_none() {
            // SAFETY: as above, and no page of it is mapped.
            let _ = self.gpu.call(|driver| unsafe { driver.unreserve(start.get(), size) });
        }
    }

    unsafe fn commit(&self, start: Addr<Device>, size: usize, _: bool) -> Result<(), AllocError> {
        let (mut from, end, page) = (start.get(), start.get() + size, self.page_size());
        while from < end {
            let until = self.mapped.lock().range(from..end).next().copied().unwrap_or(end);
            if from < until {
                // SAFETY: these are whole pages of the caller's reservation, and none is mapped.
                let result = self.gpu.call(|driver| unsafe { driver.map(from, until - from) });
                result.map_err(|code| refusal(code, size))?;
                self.mapped.lock().extend((from..until).step_by(page));
            }
            from = until + page;
        }
        Ok(())
    }

    unsafe fn purge(&self, start: Addr<Device>, size: usize) -> bool {
        // SAFETY: the caller says that the pages are unused, and the gate has waited.
        unsafe { self.unmap(start.get(), size) != 0 }
    }
}
