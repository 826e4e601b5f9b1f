//! Charging a request's body to its budget.

use super::Budget;
use bytes::{Buf, BufMut, Bytes};
use core::mem;
use core::pin::Pin;
use core::task::{Context, Poll};
use http_body::{Body, Frame, SizeHint};

/// A request's body, as the handler under a [`BudgetLayer`](super::BudgetLayer) gets it.
///
/// A server reads into buffers of its own, outside any handler. A handler that kept those could
/// fill the heap while its budget stayed empty. So each frame is copied inside the budget.
#[derive(Debug)]
pub struct BudgetBody<B> {
    inner: B,
    budget: Budget,
    /// Whether the last poll was cut short because the budget is over.
    has_yielded: bool,
}

impl<B> BudgetBody<B> {
    pub(super) fn new(inner: B, budget: Budget) -> Self {
        Self { inner, budget, has_yielded: false }
    }
}

fn copy(data: impl Buf) -> Bytes {
    let mut copy = Vec::with_capacity(data.remaining());
    copy.put(data);
    copy.into()
}

impl<B: Body + Unpin> Body for BudgetBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        // A body that is always ready, as from a decompressor, would give `run` no chance to stop
        // its reader. Only once for each frame, since the reader may be outside any `run`.
        if !mem::take(&mut self.has_yielded) && self.budget.check().is_err() {
            self.has_yielded = true;
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let polled = Pin::new(&mut self.inner).poll_frame(context);
        polled.map_ok(|frame| frame.map_data(|data| self.budget.enter(|| copy(data))))
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}
