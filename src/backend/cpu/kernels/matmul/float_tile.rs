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
    let (blocks, count) = (tile.as_chunks_mut::<DEPTH_STEP>().0, rows.len() / width);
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
    pub fn multiply<S: Simd>(self, simd: S, dtype: Dtype, rows: usize, panels: usize) {
        macro_rules! shapes {
            ($(($rows:literal, $panels:literal))*) => {
                match (rows, panels) {
                    $(($rows, $panels) if const { $rows <= tile_rows(S::REGISTERS) } => match dtype {
                        Dtype::Bf16 => simd.run(Shaped::<$rows, $panels, { Dtype::Bf16 as u8 }>(self)),
                        Dtype::F16 => simd.run(Shaped::<$rows, $panels, { Dtype::F16 as u8 }>(self)),
                        Dtype::F32 => simd.run(Shaped::<$rows, $panels, { Dtype::F32 as u8 }>(self)),
                    },)*
                    _ => unreachable!("no tile of {rows} rows and {panels} panels"),
                }
            };
        }
        shapes!((1, 2)(2, 2)(1, 1)(2, 1)(3, 1)(4, 1)(5, 1)(6, 1)(7, 1)(8, 1)(9, 1)(10, 1)(11, 1)(12, 1));
    }
}

struct Shaped<'a, const ROWS: usize, const PANELS: usize, const DTYPE: u8>(Tile<'a, f32>);

impl<const ROWS: usize, const PANELS: usize, const DTYPE: u8> Kernel for Shaped<'_, ROWS, PANELS, DTYPE> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Tile { input, panels, panel_bytes, mut ahead, ahead_bytes, sums } = self.0;
        let line_bytes = 2 * S::LANES * if DTYPE == Dtype::F32 as u8 { 4 } else { 2 };
        let depth = panel_bytes / line_bytes;
        let ahead_step = ahead_bytes.div_ceil(depth);
        assert!(input.len() == ROWS * depth && panels.len() >= PANELS * panel_bytes);
        const { assert!(PANELS <= 2) };
        let gap = panels.len() - panel_bytes;
        let mut chains = [[[simd.splat(0.0); 2]; PANELS]; ROWS];
        let mut line = panels.as_ptr();
        for block in input.as_chunks::<DEPTH_STEP>().0.as_chunks::<ROWS>().0 {
            for step in 0..DEPTH_STEP {
                for panel in 0..PANELS {
                    simd.prefetch(ahead.wrapping_add(panel * gap));
                    // SAFETY: `line` has advanced fewer than `depth` times, so by the assertion it is in the first
                    // panel, and the second ends where `panels` does.
                    let weights = unsafe { load_line::<S, DTYPE>(simd, line.add(panel * gap)) };
                    for row in 0..ROWS {
                        let value = simd.splat(block[row][step]);
                        for side in 0..2 {
                            chains[row][panel][side] = simd.mul_add(value, weights[side], chains[row][panel][side]);
                        }
                    }
                }
                line = line.wrapping_add(line_bytes);
                ahead = ahead.wrapping_add(ahead_step);
            }
        }
        for row in 0..ROWS {
            for panel in 0..PANELS {
                for side in 0..2 {
                    simd.write(chains[row][panel][side], &mut sums[((row * PANELS + panel) * 2 + side) * S::LANES..]);
                }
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
