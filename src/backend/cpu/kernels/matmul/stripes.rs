//! Stores the pieces of a matrix's panels alternately in two regions of memory, called stripes.
//!
//! One core reads two distant streams about 20% faster than it reads one. More than two streams gain nothing further.

use std::io;

use super::super::memory::{Arena, Block, Upcoming};
use super::super::pool::{Disjoint, Pool};
use super::super::simd::Simd;

const STRIPES: usize = 2;
/// The least prefetch distance in each stripe, when a panel is read only once.
const STREAM_AHEAD_BYTES: usize = 2048;

#[derive(Clone, Copy, PartialEq)]
pub struct PanelSize {
    pub pieces: usize,
    pub piece_bytes: usize,
}

pub struct Stripes {
    data: Block,
    pub size: PanelSize,
    pub panels: usize,
}

impl Stripes {
    /// Allocates and fills the panels. `fill` receives a panel's index and a zeroed buffer for its consecutive pieces.
    pub fn new(
        (pool, arena): (&mut Pool, &mut Arena),
        size: PanelSize,
        panels: usize,
        fill: impl Fn(usize, &mut [u8]) + Sync,
    ) -> io::Result<Self> {
        let PanelSize { pieces, piece_bytes } = size;
        let stripe_bytes = (panels * pieces).div_ceil(STRIPES) * piece_bytes;
        let mut data = arena.allocate(STRIPES * stripe_bytes)?;
        let stripes = Disjoint::new(&mut data);
        let mut buffers = vec![Vec::new(); pool.threads()];
        pool.for_each_with(&mut buffers, panels, |buffer, panel| {
            buffer.clear();
            buffer.resize(pieces * piece_bytes, 0);
            fill(panel, buffer);
            for (bytes, piece) in buffer.chunks_exact(piece_bytes).zip(panel * pieces..) {
                let start = piece % STRIPES * stripe_bytes + piece / STRIPES * piece_bytes;
                // SAFETY: each piece has a place of its own, and belongs to one panel.
                unsafe { stripes.slice(start..start + piece_bytes) }.copy_from_slice(bytes);
            }
        });
        Ok(Self { data, size, panels })
    }

    /// Returns a panel's pieces for one of several `passes` over it. Each pass prefetches its share of the next panel,
    /// which keeps the memory bus busy.
    #[inline(always)]
    pub fn read(&self, panel: usize, pass: usize, passes: usize) -> Pieces<'_> {
        let PanelSize { pieces, piece_bytes } = self.size;
        let in_stripe = pieces * piece_bytes / STRIPES;
        let ahead_step = piece_bytes.div_ceil(STRIPES * passes);
        let lead =
            if passes == 1 { STREAM_AHEAD_BYTES.max(piece_bytes) } else { in_stripe + pass * pieces * ahead_step };
        let next = panel * pieces;
        let ahead = panel * in_stripe + lead;
        let stripe_bytes = self.data.len() / STRIPES;
        Pieces {
            data: &self.data,
            stripe_bytes,
            stride: piece_bytes,
            next,
            end: next + pieces,
            ahead,
            ahead_step,
            others: [].iter(),
        }
    }

    /// Returns the pieces of a panel and of the next, to be read side by side. They prefetch the two panels after them.
    #[inline(always)]
    pub fn read_pair(&self, first: usize) -> [Pieces<'_>; 2] {
        let in_stripe = self.size.pieces * self.size.piece_bytes / STRIPES;
        [first, first + 1].map(|panel| Pieces { ahead: (panel + 2) * in_stripe, ..self.read(panel, 0, 1) })
    }

    /// Returns a copy of a panel, as it was filled.
    pub fn panel(&self, panel: usize) -> Vec<u8> {
        let mut pieces = self.read(panel, 0, 1);
        let PanelSize { pieces: count, piece_bytes } = self.size;
        Vec::from_iter((0..count).map(|_| pieces.next_piece(piece_bytes).bytes)).concat()
    }
}

pub struct Pieces<'a> {
    data: &'a [u8],
    /// The distance between the two stripes, and that between the pieces of one.
    stripe_bytes: usize,
    stride: usize,
    next: usize,
    end: usize,
    /// The next offset to prefetch in a stripe.
    ahead: usize,
    ahead_step: usize,
    /// Taking a piece also prefetches one of these runs of [`Upcoming`]. All at once, they would stall the core.
    pub others: std::slice::Iter<'a, usize>,
}

pub struct Piece<'a> {
    pub bytes: &'a [u8],
    ahead: *const u8,
}

impl<'a> Pieces<'a> {
    /// Returns pieces that lie one after another, in memory that is already in a cache.
    #[inline(always)]
    pub fn consecutive(data: &'a [u8], piece_bytes: usize) -> Self {
        let end = data.len() / piece_bytes;
        Self {
            data,
            stripe_bytes: piece_bytes,
            stride: STRIPES * piece_bytes,
            next: 0,
            end,
            ahead: STRIPES * piece_bytes,
            ahead_step: piece_bytes,
            others: [].iter(),
        }
    }

    /// Leaves the prefetching of these pieces to the hardware. The prefetch instructions stay, and all go to one place.
    #[inline(always)]
    pub fn stop_prefetching(&mut self) {
        self.ahead = 0;
        self.ahead_step = 0;
    }

    #[inline(always)]
    pub fn left(&self) -> usize {
        self.end - self.next
    }

    /// Returns the next piece. The caller passes the piece's size, because it knows the size at compile time.
    #[inline(always)]
    pub fn take<S: Simd>(&mut self, simd: S, piece_bytes: usize) -> Piece<'a> {
        if let Some(&run) = self.others.next() {
            simd.prefetch_lines(std::ptr::without_provenance(run), Upcoming::RUN_BYTES);
        }
        self.next_piece(piece_bytes)
    }

    #[inline(always)]
    fn next_piece(&mut self, piece_bytes: usize) -> Piece<'a> {
        let stripe = self.next % STRIPES * self.stripe_bytes;
        let place = self.next / STRIPES * self.stride;
        let ahead = self.data.as_ptr().wrapping_add(stripe + self.ahead);
        self.next += 1;
        self.ahead += self.ahead_step;
        Piece { bytes: &self.data[stripe + place..stripe + place + piece_bytes], ahead }
    }
}

impl Piece<'_> {
    /// Prefetches `length` bytes of later weights. Call it when reading `length` bytes at `offset` in this piece.
    #[inline(always)]
    pub fn prefetch<S: Simd>(&self, simd: S, offset: usize, length: usize) {
        simd.prefetch_lines(self.ahead.wrapping_add(offset), length);
    }
}
