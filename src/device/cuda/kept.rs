//! The heap's share in a cudarc stream.

use super::context::Current;
use crate::device::engine::driver::{Keeper, RawStream};
use cudarc::driver::CudaStream;
use std::mem::ManuallyDrop;
use std::sync::Arc;

/// The handle of `stream`, with the legacy stream's two spellings made one.
pub(crate) fn raw_stream(stream: &CudaStream) -> RawStream {
    RawStream(stream.cu_stream().expose_provenance().max(RawStream::LEGACY.0))
}

pub(crate) struct KeptStream(ManuallyDrop<Arc<CudaStream>>);

impl KeptStream {
    pub(crate) fn keeper(stream: Arc<CudaStream>) -> Box<dyn Keeper> {
        Box::new(Self(ManuallyDrop::new(stream)))
    }

    pub(crate) fn get(&self) -> &Arc<CudaStream> {
        &self.0
    }
}

impl Keeper for KeptStream {
    fn is_last(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }
}

impl Drop for KeptStream {
    fn drop(&mut self) {
        // cudarc binds a stream's context to destroy it, and any thread's call may end up here.
        let _restore = Current::save();
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}
