//! Multiplies rows by float weights. Each output is one chain of fused multiply-adds over the inputs, in order.

use super::super::simd::{Kernel, Simd, padded_block};
use super::float_panel::DEPTH_STEP;
use super::tile::Tile;
use crate::tensor::Dtype;

/// Returns the most rows in a tile. Each row takes two accumulators, and a quarter of the registers is left for weights
/// and inputs.
pub const fn tile_rows(registers: usize) -> usize {
    registers * 3 / 8
}

/// Lays out a tile's `rows` of `width` as `[depth / DEPTH_STEP][row][DEPTH_STEP]`.
pub fn pack_rows(rows: &[f32], width: usize, tile: &mut [f32]) {
    let blocks = tile.as_chunks_mut::<DEPTH_STEP>().0;
    let count = rows.len() / width;
    for (index, row) in rows.chunks_exact(width).enumerate() {
        let (whole, tail) = row.as_chunks::<DEPTH_STEP>();
        for (step, block) in whole.iter().enumerate() {
            blocks[step * count + index] = *block;
        }
        if !tail.is_empty() {
            blocks[whole.len() * count + index] = padded_block(tail, 0.0);
        }
    }
}

impl Tile<'_, f32> {
    #[inline(always)]
    pub fn multiply<S: Simd>(self, simd: S, dtype: Dtype, rows: usize) {
        macro_rules! shapes {
            ($($rows:literal)*) => {
                match rows {
                    $($rows if const { $rows <= tile_rows(S::REGISTERS) } => match dtype {
                        Dtype::Bf16 => simd.run(Shaped::<$rows, { Dtype::Bf16 as u8 }>(self)),
                        Dtype::F16 => simd.run(Shaped::<$rows, { Dtype::F16 as u8 }>(self)),
                        Dtype::F32 => simd.run(Shaped::<$rows, { Dtype::F32 as u8 }>(self)),
                    },)*
                    _ => unreachable!("no tile of {rows} rows"),
                }
            };
        }
        shapes!(1 2 3 4 5 6 7 8 9 10 11 12);
    }
}

struct Shaped<'a, const ROWS: usize, const DTYPE: u8>(Tile<'a, f32>);

impl<const ROWS: usize, const DTYPE: u8> Kernel for Shaped<'_, ROWS, DTYPE> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Tile { input, mut pieces, sums } = self.0;
        let line_bytes = 2 * S::LANES * if DTYPE == Dtype::F32 as u8 { 4 } else { 2 };
        assert!(input.len() == ROWS * pieces.left() * DEPTH_STEP);
        let mut chains = [[simd.splat(0.0); 2]; ROWS];
        for block in input.as_chunks::<DEPTH_STEP>().0.as_chunks::<ROWS>().0 {
            let piece = pieces.take(simd, DEPTH_STEP * line_bytes);
            for first in (0..DEPTH_STEP).step_by(2) {
                piece.prefetch(simd, first * line_bytes, 2 * line_bytes);
                for step in first..first + 2 {
                    // SAFETY: the piece has a line for each step.
                    let weights = unsafe { load_line::<S, DTYPE>(simd, piece.bytes.as_ptr().add(step * line_bytes)) };
                    for row in 0..ROWS {
                        let value = simd.splat(block[row][step]);
                        for side in 0..2 {
                            chains[row][side] = simd.mul_add(value, weights[side], chains[row][side]);
                        }
                    }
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

/// # Safety
/// A whole line of a panel of this type must be readable at `line`.
#[inline(always)]
unsafe fn load_line<S: Simd, const DTYPE: u8>(simd: S, line: *const u8) -> [S::Vector; 2] {
    // SAFETY: each arm reads `2 * LANES` values of its type, which is one line.
    unsafe {
        if DTYPE == Dtype::Bf16 as u8 {
            simd.load_bf16_pairs(line.cast())
        } else if DTYPE == Dtype::F16 as u8 {
            [simd.load_f16(line.cast()), simd.load_f16(line.cast::<u16>().add(S::LANES))]
        } else {
            [simd.load(line.cast()), simd.load(line.cast::<f32>().add(S::LANES))]
        }
    }
}
