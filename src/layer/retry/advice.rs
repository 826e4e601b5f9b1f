//! What a heap knows, and the layers under [`Retry`](super::Retry) do not.

use super::pressure::Fill;

/// How the calling thread takes to waiting.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Manner {
    Ordinary,
    /// Goes ahead of the waiters, because its progress frees memory or explains the shortage.
    Urgent,
    /// Goes ahead of them too, and is refused rather than made to wait.
    Impatient,
}

/// None of these may allocate or wait.
pub(crate) struct Advice {
    /// `true` only if use is surely under the soft threshold. It is asked after every success.
    pub(crate) is_calm: fn() -> bool,
    /// It is given the bytes of a request that has been served, and that the heap has yet to count.
    pub(crate) fill: fn(usize) -> Fill,
    /// The bytes in use, roughly and cheaply.
    pub(crate) in_use: fn() -> usize,
    /// How much of the use is the calling thread's doing.
    pub(crate) growth: fn() -> usize,
    pub(crate) manner: fn() -> Manner,
    /// Called each time that the first waiter finds that a reclaim is not enough.
    pub(crate) on_shortfall: fn(),
}
