//! Quantizes a group of floats to 16-bit integers with one scale. The integers are called halves, because two of them
//! fill a 32-bit word.

use super::simd::{MAX_PARTS, Simd, VIRTUAL_LANES, fold_lanes, padded_block};

/// The largest Euclidean length of a scaled group. Rounding adds at most 40 to the length of a group of 6,400 values.
/// By Cauchy-Schwarz, the dot product of two groups that are no longer than 46,340 fits 32 bits, even if partial sums
/// wrap.
const LONGEST: f32 = 46_300.0;
const LARGEST: f32 = i16::MAX as f32;
/// A group whose largest magnitude is below this counts as zero, because its inverse scale would overflow.
pub const SMALLEST_PEAK: f32 = 1e-30;
/// Adding 1.5 * 2^23 rounds to the nearest integer, and leaves it in the low bits.
const ROUNDER: f32 = 12_582_912.0;

/// Returns the largest magnitude. Magnitudes are compared as integers, so the result is NaN if any value is NaN.
#[inline(always)]
pub fn peak_magnitude(values: &[f32]) -> f32 {
    let mut peak = 0;
    for value in values {
        peak = u32::max(peak, value.to_bits() & !(1 << 31));
    }
    f32::from_bits(peak)
}

/// Returns a scale that keeps the group's dot product with any group scaled this way within 32 bits. The scale is
/// rounded up to a bf16.
#[inline(always)]
pub fn scale_for_length<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let peak = peak_magnitude(values);
    if !(SMALLEST_PEAK..=f32::MAX).contains(&peak) {
        return unusable_scale(peak);
    }
    // Dividing by the peak first keeps the squares finite.
    let scale = peak * (length(simd, values, 1.0 / peak) * (1.0 / LONGEST)).max(1.0 / LARGEST);
    f32::from_bits((scale.to_bits() + 0xffff) & !0xffff)
}

/// Returns the scale of [`scale_for_length`] or the next power of two, whichever gives the smaller rounding error. The
/// power of two is coarser, but it represents all but the smallest bf16 values exactly.
#[inline(always)]
pub fn scale_for_weights<S: Simd, const GROUP: usize>(simd: S, values: &[f32]) -> f32 {
    const FRACTION: u32 = (1 << 23) - 1;
    let finest = scale_for_length(simd, values);
    let scales = [finest, f32::from_bits((finest.to_bits() + FRACTION) & !FRACTION)];
    let mut losses = [0.0; 2];
    for (loss, scale) in losses.iter_mut().zip(scales) {
        let inverse = inverse(scale);
        let mut misses = [0.0; GROUP];
        for (miss, value) in misses.iter_mut().zip(values) {
            *miss = value * inverse - (value * inverse + ROUNDER - ROUNDER);
        }
        *loss = scale * length(simd, &misses, 1.0);
    }
    scales[usize::from(losses[1] < losses[0])]
}

/// Returns the Euclidean length of the values, each times `unit`.
#[inline(always)]
fn length<S: Simd>(simd: S, values: &[f32], unit: f32) -> f32 {
    let unit = simd.splat(unit);
    let (blocks, tail) = values.as_chunks::<VIRTUAL_LANES>();
    let mut squares = [simd.splat(0.0); MAX_PARTS];
    for block in blocks {
        add_squares(simd, block, unit, &mut squares);
    }
    if !tail.is_empty() {
        add_squares(simd, &padded_block(tail, 0.0), unit, &mut squares);
    }
    fold_lanes(simd, squares, |a, b| a + b).sqrt()
}

#[inline(always)]
fn add_squares<S: Simd>(simd: S, block: &[f32], unit: S::Vector, squares: &mut [S::Vector; MAX_PARTS]) {
    for part in 0..S::PARTS {
        let values = simd.mul(simd.read(&block[part * S::LANES..]), unit);
        squares[part] = simd.mul_add(values, values, squares[part]);
    }
}

/// Returns a scale under which the largest magnitude fills 16 bits.
#[inline(always)]
pub fn scale_for_peak(values: &[f32]) -> f32 {
    let peak = peak_magnitude(values);
    if (SMALLEST_PEAK..=f32::MAX).contains(&peak) { peak / LARGEST } else { unusable_scale(peak) }
}

/// Returns zero for a negligible group. Returns NaN for a group with an infinity or a NaN, so that every result that
/// uses the group is NaN.
#[inline(always)]
fn unusable_scale(peak: f32) -> f32 {
    if peak < SMALLEST_PEAK { 0.0 } else { f32::NAN }
}

/// Returns the factor by which a value is multiplied before it is rounded to an integer.
#[inline(always)]
pub fn inverse(scale: f32) -> f32 {
    if scale > 0.0 { 1.0 / scale } else { 0.0 }
}

#[inline(always)]
pub fn round(value: f32, inverse: f32) -> u16 {
    (value * inverse + ROUNDER).to_bits() as u16
}

/// Rounds `values` and packs two into each word. The first of each pair goes in the low 16 bits.
#[inline(always)]
pub fn round_pairs(values: &[f32], scale: f32, words: &mut [u32]) {
    // The CPUs that we run on are little-endian.
    let (halves, inverse): (&mut [u16], _) = (bytemuck::cast_slice_mut(words), inverse(scale));
    for (half, &value) in halves[..values.len()].iter_mut().zip(values) {
        *half = round(value, inverse);
    }
    if values.len() % 2 == 1 {
        halves[values.len()] = 0;
    }
}
