//! The bytes of the simulated card. Only those copied in from the host take host memory.

use super::ranges::Ranges;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::Arc;

/// What memory that was never written reads as. Not zero, so that relying on it shows.
const UNWRITTEN: u8 = 0xcd;

/// A byte of a user's value, which may be padding.
pub(super) type Byte = MaybeUninit<u8>;

#[derive(Clone)]
enum Piece {
    Zeros,
    /// `bytes[0]` belongs at `origin`, wherever the piece has since been cut.
    Data {
        origin: usize,
        bytes: Arc<[Byte]>,
    },
}

#[derive(Default)]
pub(super) struct Contents(Ranges<Piece>);

impl Contents {
    pub(super) fn forget(&mut self, range: Range<usize>) {
        self.0.clear(range);
    }

    pub(super) fn zero(&mut self, range: Range<usize>) {
        self.0.set(range, Piece::Zeros);
    }

    pub(super) fn write(&mut self, origin: usize, bytes: &[Byte]) {
        self.0.set(origin..origin + bytes.len(), Piece::Data { origin, bytes: bytes.into() });
    }

    pub(super) fn read(&self, start: usize, out: &mut [Byte]) {
        out.fill(Byte::new(UNWRITTEN));
        for (part, piece) in self.0.within(start..start + out.len()) {
            let out = &mut out[part.start - start..part.end - start];
            match piece {
                Piece::Zeros => out.fill(Byte::new(0)),
                Piece::Data { origin, bytes } => {
                    out.copy_from_slice(&bytes[part.start.wrapping_sub(*origin)..][..part.len()]);
                }
            }
        }
    }

    pub(super) fn copy(&mut self, from: Range<usize>, to: usize) {
        let moved = |address: usize| address.wrapping_sub(from.start).wrapping_add(to);
        let pieces: Vec<_> =
            self.0.within(from.clone()).map(|(part, piece)| (part, piece.clone())).collect();
        self.forget(to..to + from.len());
        for (part, mut piece) in pieces {
            if let Piece::Data { origin, .. } = &mut piece {
                *origin = moved(*origin);
            }
            self.0.set(moved(part.start)..moved(part.end), piece);
        }
    }
}
