//! The driver's plain allocations as a [`Source`].

use super::driver::{ALIGN, Code, Memory};
use super::gpu::Gpu;
use crate::source::{Addr, AllocError, Block, Request, Source};

/// The driver takes larger allocations from the card in multiples of this.
pub(super) const DRIVER_PAGE: usize = 2 << 20;

/// The addresses that a driver hands out.
pub(crate) enum Device {}

/// How a device heap gets its memory from the driver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backing {
    /// Segments from `cuMemAlloc`, which are split into buffers.
    #[default]
    Segments,
    /// Memory from `cuMemCreate`, which is mapped where it is needed and moved when it is idle.
    /// It cannot be shared by IPC, RDMA or peer access.
    Mapped,
    /// One driver allocation of the exact size for each buffer, for compute-sanitizer.
    PassThrough,
}

pub(crate) struct Backend {
    pub(super) gpu: &'static Gpu,
    pub(super) memory: Memory,
}

/// Not a `From`, whose presence under a feature would change type inference in users' code.
pub(crate) fn backend_error(code: Code) -> AllocError {
    AllocError::Backend { code: code.0.cast_signed() }
}

/// The failure of a call that needed `requested` bytes of memory.
pub(super) fn refusal(code: Code, requested: usize) -> AllocError {
    if code == Code::OUT_OF_MEMORY {
        AllocError::Exhausted { requested }
    } else {
        backend_error(code)
    }
}

// SAFETY: each block is one driver allocation of the size asked for, aligned to `ALIGN`.
unsafe impl Source for Backend {
    type Space = Device;

    fn quantum(&self) -> usize {
        1
    }

    fn allocate(&self, request: Request) -> Result<Block<Device>, AllocError> {
        if request.align() > ALIGN {
            return Err(AllocError::Unsupported);
        }
        let size = request.size().max(1);
        let start = self.gpu.call(|driver| driver.allocate(self.memory, size));
        Ok(Block::new(Addr::new(start.map_err(|code| refusal(code, size))?), size))
    }

    unsafe fn release(&self, block: Block<Device>) {
        // A failure leaves nothing to do: the context is lost, or the process is exiting.
        // SAFETY: the block is one allocation, which the caller says that nothing uses.
        let _ = self.gpu.call(|driver| unsafe { driver.free(self.memory, block.addr.get()) });
    }
}
