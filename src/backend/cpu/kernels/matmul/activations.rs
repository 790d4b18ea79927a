//! Quantizes rows for the integer tiles. Each group of a row has its own scale, so no row depends on another.

use super::super::halves::{SMALLEST_PEAK, peak_magnitude, round};
use super::super::simd::{Kernel, Simd};
use crate::tensor::QuantShape;

/// 8-bit weights are multiplied by 12-bit activations, which cost no more on AVX2. [`Simd::load_pairs`] scales the
/// weights by 256, and a group's sum then just fits 32 bits.
const WIDE_LIMIT: f32 = 2047.0;
const NARROW_LIMIT: f32 = 127.0;

/// Indices of the words that follow the integers in each group of a row.
pub mod word {
    /// The initial value of the dot product. It corrects a sum over unsigned codes to the sum over centred codes.
    pub const START: usize = 0;
    pub const SCALE: usize = 1;
    /// The scale times the sum of the group's integers. Weight types that have a minimum multiply it by this word.
    pub const TOTAL: usize = 2;
    pub const COUNT: usize = 3;
}

/// Returns the number of words that a group's integers take. The tile multiplies one word in each step.
pub const fn steps(shape: QuantShape) -> usize {
    shape.group / if shape.is_wide() { 2 } else { 4 }
}

pub fn words_per_row(shape: QuantShape, width: usize) -> usize {
    width.next_multiple_of(shape.block) / shape.group * (steps(shape) + word::COUNT)
}

/// Lays out a tile's `rows` of `width` as `[group][row][word]`.
pub struct QuantizeRows<'a> {
    pub rows: &'a [f32],
    pub width: usize,
    pub shape: QuantShape,
    pub tile: &'a mut [u32],
}

impl Kernel for QuantizeRows<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        match self.shape.group {
            _ if self.shape.is_wide() => self.groups::<S, 32, true>(),
            16 => self.groups::<S, 16, false>(),
            _ => self.groups::<S, 32, false>(),
        }
    }
}

impl QuantizeRows<'_> {
    #[inline(always)]
    fn groups<S: Simd, const GROUP: usize, const WIDE: bool>(self) {
        let count = self.rows.len() / self.width;
        let size = steps(self.shape) + word::COUNT;
        for (index, row) in self.rows.chunks_exact(self.width).enumerate() {
            let (whole, tail) = row.as_chunks::<GROUP>();
            let mut padded = [0.0; GROUP];
            padded[..tail.len()].copy_from_slice(tail);
            for group in 0..self.width.div_ceil(GROUP) {
                let words = &mut self.tile[(group * count + index) * size..][..size];
                quantize::<S, GROUP, WIDE>(whole.get(group).unwrap_or(&padded), self.shape.centre(), words);
            }
        }
    }
}

#[inline(always)]
pub fn quantize<S: Simd, const GROUP: usize, const WIDE: bool>(values: &[f32; GROUP], centre: i32, words: &mut [u32]) {
    // A NaN reaches every output through the scale.
    let peak = peak_magnitude(values);
    let limit = if WIDE { WIDE_LIMIT } else { NARROW_LIMIT };
    let (scale, inverse) = if peak < SMALLEST_PEAK { (0.0, 0.0) } else { (peak / limit, limit / peak) };
    let (packed, rest) = words.split_at_mut(GROUP / if WIDE { 2 } else { 4 });
    if WIDE {
        let halves: &mut [u16] = bytemuck::cast_slice_mut(packed);
        for index in 0..GROUP {
            halves[index] = round(values[index], inverse);
        }
        rest[word::SCALE] = (scale / 256.0).to_bits();
        return;
    }
    let codes: &mut [u8] = bytemuck::cast_slice_mut(packed);
    for index in 0..GROUP {
        codes[index] = round(values[index], inverse) as u8;
    }
    let [first, second] = pair_totals(codes.as_chunks().0);
    rest[word::START] = if S::HALVED_DOTS {
        two_halves(-centre * first, -centre * second)
    } else {
        (-centre * (first + second)) as u32
    };
    rest[word::SCALE] = scale.to_bits();
    rest[word::TOTAL] = (scale * (first + second) as f32).to_bits();
}

/// Returns two totals of the signed codes: that of the first two in every four, and that of the other two. It processes
/// eight codes at a time as one `u64`.
#[inline(always)]
fn pair_totals(codes: &[[u8; 8]]) -> [i32; 2] {
    const EVEN_BYTES: u64 = 0x00ff_00ff_00ff_00ff;
    let mut sums = 0;
    for &eight in codes {
        let unsigned = u64::from_le_bytes(eight) ^ u64::from_le_bytes([0x80; 8]);
        sums += (unsigned & EVEN_BYTES) + (unsigned >> 8 & EVEN_BYTES);
    }
    let sums = sums + (sums >> 32);
    let offset = 0x80 * 4 * codes.len() as i32;
    [i32::from(sums as u16) - offset, i32::from((sums >> 16) as u16) - offset]
}

#[inline(always)]
fn two_halves(low: i32, high: i32) -> u32 {
    u32::from(low as u16) | (high as u32) << 16
}
