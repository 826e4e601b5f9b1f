//! For systems where a helper thread blocks no signal.

#[derive(Clone, Copy)]
pub(crate) struct SignalMask;

impl SignalMask {
    pub(crate) fn current() -> Self {
        Self
    }

    pub(crate) fn apply_during(self, work: impl FnOnce()) {
        work();
    }
}
