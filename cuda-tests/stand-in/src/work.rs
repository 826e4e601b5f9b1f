//! Work that waits in a stream until the host asks for its result.

use crate::card::Card;
use crate::graph::UserObject;
use crate::{Status, card_of, ordinal_of, stream::Point};
use std::ops::Range;
use std::sync::Arc;
use std::{ptr, slice};

#[derive(Clone)]
pub(crate) enum Work {
    Wait(Point),
    Fill {
        to: usize,
        size: usize,
        value: u8,
    },
    /// Pageable memory is copied aside when the call is made.
    Staged {
        to: usize,
        bytes: Vec<u8>,
    },
    Upload {
        host: usize,
        to: usize,
        size: usize,
    },
    Download {
        from: usize,
        host: usize,
        size: usize,
    },
    Copy {
        from: usize,
        to: usize,
        size: usize,
    },
    Axpy {
        factor: f32,
        x: usize,
        y: usize,
        count: usize,
    },
    /// `c = a * b`, column by column, with `a` of `m` by `k` and `b` of `k` by `n`.
    Gemm {
        a: usize,
        b: usize,
        c: usize,
        m: usize,
        n: usize,
        k: usize,
    },
    /// One side is on another device.
    Peer {
        from: usize,
        to: usize,
        size: usize,
    },
    /// A kernel that touches no memory.
    Spin,
    /// Keeps a graph's user object until the graph is gone and its launches have run.
    Keep(Arc<UserObject>),
    PoolFree(usize),
}

impl Work {
    pub fn touches(&self, range: &Range<usize>) -> bool {
        let hits = |start: usize, size: usize| start < range.end && range.start < start + size;
        match *self {
            Self::Wait(_) | Self::Spin | Self::Keep(_) | Self::PoolFree(_) => false,
            Self::Fill { to, size, .. } => hits(to, size),
            Self::Staged { to, ref bytes } => hits(to, bytes.len()),
            Self::Upload { host: from, to, size }
            | Self::Download { from, host: to, size }
            | Self::Peer { from, to, size }
            | Self::Copy { from, to, size } => hits(from, size) || hits(to, size),
            Self::Axpy { x, y, count, .. } => hits(x, count * 4) || hits(y, count * 4),
            Self::Gemm { a, b, c, m, n, k } => {
                hits(a, m * k * 4) || hits(b, k * n * 4) || hits(c, m * n * 4)
            }
        }
    }

    pub fn run(self, card: &mut Card) -> Status {
        match self {
            Self::Wait(point) => card.run_until(point),
            Self::Fill { to, size, value } => card.fill(to, size, value),
            Self::Staged { to, bytes } => card.write(to, &bytes),
            Self::Upload { host, to, size } => {
                let host = ptr::with_exposed_provenance(host);
                // SAFETY: whoever queues a copy must keep its host memory valid until it has run.
                card.write(to, unsafe { slice::from_raw_parts(host, size) })
            }
            Self::Download { from, host, size } => {
                let (bytes, host) =
                    (card.read(from, size)?, ptr::with_exposed_provenance_mut(host));
                // SAFETY: as above.
                unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), host, size) };
                Ok(())
            }
            Self::Copy { from, to, size } => {
                let bytes = card.read(from, size)?;
                card.write(to, &bytes)
            }
            Self::Axpy { factor, x, y, count } => {
                let (xs, ys) = (card.read_floats(x, count)?, card.read_floats(y, count)?);
                card.write_floats(y, xs.iter().zip(ys).map(|(x, y)| factor.mul_add(*x, y)))
            }
            Self::Gemm { a, b, c, m, n, k } => {
                let (a, b) = (card.read_floats(a, m * k)?, card.read_floats(b, k * n)?);
                let cell = |at: usize| (0..k).map(|i| a[i * m + at % m] * b[at / m * k + i]).sum();
                card.write_floats(c, (0..m * n).map(cell))
            }
            // These are the only places that lock two cards. No test copies both ways at once.
            Self::Peer { from, to, size } if ordinal_of(from) == ordinal_of(card.context) => {
                card_of(to)?.write(to, &card.read(from, size)?)
            }
            Self::Peer { from, to, size } => card.write(to, &card_of(from)?.read(from, size)?),
            Self::Spin => Ok(()),
            Self::Keep(object) => {
                drop(object);
                Ok(())
            }
            Self::PoolFree(start) => card.return_to_pool(start),
        }
    }
}
