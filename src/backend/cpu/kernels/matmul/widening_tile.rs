//! Multiplies unrounded rows by MXFP4 weights, which are widened in registers. Each output is one chain of fused
//! multiply-adds over the inputs, in order, and so has the bits of the same weights stored as floats.

use super::super::simd::{Kernel, Simd};
use super::float_panel::DEPTH_STEP;
use super::quant_panel::QuantPanel;
use super::tile::Tile;
use crate::tensor::Quant;

/// [`Simd::load_table_pairs`] gives each integer times this.
const PAIR_SCALE: f32 = 256.0;
/// A line of codes has this many inputs.
const LINE_INPUTS: usize = 4;

/// Returns the most rows in a tile. Each row takes two accumulators, and widening takes the other half of the registers.
pub const fn tile_rows(registers: usize) -> usize {
    registers / 4
}

impl Tile<'_, f32> {
    #[inline(always)]
    pub fn multiply_mxfp4<S: Simd>(self, simd: S, rows: usize) {
        macro_rules! shapes {
            ($($rows:literal)*) => {
                match rows {
                    $($rows if const { $rows <= tile_rows(S::REGISTERS) } => simd.run(Shaped::<$rows>(self)),)*
                    _ => unreachable!("no tile of {rows} rows"),
                }
            };
        }
        shapes!(1 2 3 4 5 6 7 8);
    }
}

struct Shaped<'a, const ROWS: usize>(Tile<'a, f32>);

impl<const ROWS: usize> Kernel for Shaped<'_, ROWS> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Tile { input, mut pieces, sums } = self.0;
        let shape = const { Quant::Mxfp4.shape() };
        let table = shape.table.expect("MXFP4 has a table");
        let block_bytes = const { QuantPanel::new(Quant::Mxfp4, S::LANES) }.block_bytes();
        let line_bytes = 4 * S::LANES;
        assert!(input.len() == ROWS * pieces.left() * shape.block);
        let mut chains = [[simd.splat(0.0); 2]; ROWS];
        let runs = input.as_chunks::<DEPTH_STEP>().0.as_chunks::<ROWS>().0;
        for block in runs.chunks_exact(shape.block / DEPTH_STEP) {
            let piece = pieces.take(simd, block_bytes);
            piece.prefetch(simd, 0, line_bytes);
            let mut scales = [simd.splat(0.0); 2];
            for side in 0..2 {
                // SAFETY: the piece begins with a 16-bit scale for each lane of each side.
                let scale = unsafe { simd.load_f16(piece.bytes.as_ptr().cast::<u16>().add(side * S::LANES)) };
                scales[side] = simd.mul(scale, simd.splat(1.0 / PAIR_SCALE));
            }
            // The scales take as many bytes as a line.
            let mut offset = line_bytes;
            for run in block {
                for first in (0..DEPTH_STEP).step_by(LINE_INPUTS) {
                    piece.prefetch(simd, offset, line_bytes);
                    for pair in 0..2 {
                        // SAFETY: the piece has a line for every four inputs of its block.
                        let codes =
                            unsafe { simd.load_table_pairs(piece.bytes.as_ptr().add(offset), 4 * pair as u32, table) };
                        for half in 0..2 {
                            // A dot product with (1, 0) or (0, 1) selects one of the two codes.
                            let picker = simd.splat_word(1 << (16 * half));
                            for side in 0..2 {
                                let integers = simd.dot_pairs(simd.splat_word(0), codes[side], picker);
                                let weights = simd.mul(simd.to_floats(integers), scales[side]);
                                for row in 0..ROWS {
                                    let value = simd.splat(run[row][first + 2 * pair + half]);
                                    chains[row][side] = simd.mul_add(value, weights, chains[row][side]);
                                }
                            }
                        }
                    }
                    offset += line_bytes;
                }
            }
        }
        for row in 0..ROWS {
            for side in 0..2 {
                simd.write(chains[row][side], &mut sums[(row * 2 + side) * S::LANES..]);
            }
        }
    }
}
