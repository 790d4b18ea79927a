//! The types that the float and the integer tiles share.

use std::ops::Range;

use super::super::simd::VIRTUAL_LANES;
use super::stripes::Pieces;

const MAX_TILE_ROWS: usize = 12;

/// Splits rows into tiles that fit the registers, as evenly as can be.
#[derive(Clone, Copy)]
pub struct Tiling {
    first: usize,
    rows: usize,
    pub count: usize,
}

impl Tiling {
    pub fn new(rows: Range<usize>, tile_rows: usize) -> Self {
        Self { first: rows.start, rows: rows.len(), count: rows.len().div_ceil(tile_rows) }
    }

    pub fn rows_of(self, tile: usize) -> Range<usize> {
        self.first + self.rows * tile / self.count..self.first + self.rows * (tile + 1) / self.count
    }

    pub fn tiles(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.count).map(move |tile| self.rows_of(tile))
    }
}

/// A tile's sums, as `[row][side][lane]` with no gaps.
pub type TileSums = [f32; MAX_TILE_ROWS * 2 * VIRTUAL_LANES];

/// The sums are read and written for every group of inputs, so no vector of them may straddle two cache lines.
#[repr(align(64))]
pub struct AlignedSums(pub TileSums);

/// The operands of one tile, which multiplies as many rows as fit the registers by one panel.
pub struct Tile<'a, Input> {
    pub input: &'a [Input],
    pub pieces: Pieces<'a>,
    pub sums: &'a mut TileSums,
}
