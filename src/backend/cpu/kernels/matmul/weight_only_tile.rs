//! Multiplies unrounded rows by weight-only codes. Each output is one chain of fused multiply-adds over the inputs, in
//! order, and so has the bits of the same weights stored as f32.
//!
//! A few rows widen the codes in registers. For more rows, a panel is widened once, and the float tiles read the result.

use super::super::simd::{Kernel, Simd, VIRTUAL_LANES};
use super::float_panel::DEPTH_STEP;
use super::stripes::Pieces;
use super::tile::TileSums;
use super::weight_only_panel::WeightOnlyPanel;
use crate::tensor::{Code, Dtype, ScaleType};

const CODES: [Code; 4] = [Code::Uint4, Code::Uint8, Code::Fp4, Code::Fp8];
const MANTISSA_BITS: u32 = 23;
const ONE: u32 = 1.0_f32.to_bits();
const SIGN: u32 = 1 << 31;

/// Returns the most rows that widen the codes in registers. Each row takes two accumulators.
pub const fn tile_rows(registers: usize) -> usize {
    registers / 4
}

/// One panel's codes.
pub struct Codes<'a> {
    pub panel: WeightOnlyPanel,
    pub pieces: Pieces<'a>,
    /// The number of inputs, in units of [`DEPTH_STEP`].
    pub steps: usize,
    /// What each column's scales are divided by. Only FP4 has this.
    pub divisors: &'a [f32],
}

macro_rules! for_code {
    ($code:expr, $simd:ident, $kernel:ident $(<$rows:literal>)? ($($field:expr),*)) => {
        match $code {
            Code::Uint4 => $simd.run($kernel::<$($rows,)? 0>($($field),*)),
            Code::Uint8 => $simd.run($kernel::<$($rows,)? 1>($($field),*)),
            Code::Fp4 => $simd.run($kernel::<$($rows,)? 2>($($field),*)),
            Code::Fp8 => $simd.run($kernel::<$($rows,)? 3>($($field),*)),
        }
    };
}

impl Codes<'_> {
    /// Multiplies one tile of `rows`, which is laid out as for the float tiles.
    #[inline(always)]
    pub fn multiply<S: Simd>(self, simd: S, input: &[f32], rows: usize, sums: &mut TileSums) {
        macro_rules! shapes {
            ($($rows:literal)*) => {
                match rows {
                    $($rows if const { $rows <= tile_rows(S::REGISTERS) } => {
                        for_code!(self.panel.format.code, simd, Multiply<$rows>(self, input, sums))
                    })*
                    _ => unreachable!("no tile of {rows} rows"),
                }
            };
        }
        shapes!(1 2 3 4 5 6 7 8);
    }

    /// Writes the weights as the lines of an f32 panel.
    #[inline(always)]
    pub fn widen<S: Simd>(self, simd: S, lines: &mut [f32]) {
        for_code!(self.panel.format.code, simd, Widen(self, lines))
    }

    /// Passes the weights of each input to `sink`, in order.
    #[inline(always)]
    fn each_input<S: Simd, const CODE: usize>(mut self, simd: S, sink: &mut impl Sink<S>) {
        let code = const { CODES[CODE] };
        let line_bytes = 4 * S::LANES;
        let codes_in_word = 32 / code.bits();
        let step_bytes = 2 * line_bytes * DEPTH_STEP / codes_in_word;
        let codes_at = self.panel.codes_at(S::LANES);
        for first_step in (0..self.steps).step_by(self.panel.steps) {
            let piece = self.pieces.take(self.panel.piece_bytes(S::LANES));
            piece.prefetch(simd, 0, codes_at);
            let factors = self.factors::<S, CODE>(simd, piece.bytes);
            let steps = piece.bytes[codes_at..].chunks_exact(step_bytes).take(self.steps - first_step);
            for (index, lines) in steps.enumerate() {
                piece.prefetch(simd, codes_at + index * step_bytes, step_bytes);
                sink.begin_step(first_step + index);
                for word in 0..DEPTH_STEP / codes_in_word {
                    let line = lines[2 * word * line_bytes..][..2 * line_bytes].as_ptr();
                    // SAFETY: the slice has a line for each side.
                    let words = unsafe { [simd.load_words(line), simd.load_words(line.add(line_bytes))] };
                    macro_rules! places {
                        ($($place:literal)*) => {$(
                            if $place < codes_in_word {
                                let first = weight(simd, code, words[0], $place, factors[0]);
                                let second = weight(simd, code, words[1], $place, factors[1]);
                                sink.take(simd, word * codes_in_word + $place, [first, second]);
                            }
                        )*};
                    }
                    places!(0 1 2 3 4 5 6 7);
                }
            }
        }
    }

    /// Reads a piece's scales and zero points, and adjusts them to what [`weight`] makes of a code.
    #[inline(always)]
    fn factors<S: Simd, const CODE: usize>(&self, simd: S, piece: &[u8]) -> [Factors<S::Vector>; 2] {
        let code = const { CODES[CODE] };
        let stored = &piece[..self.panel.zero_points_at(S::LANES)];
        let start = stored.as_ptr();
        // SAFETY: `stored` has a scale of this type for each lane of each side.
        let scales = unsafe {
            match self.panel.format.scale {
                ScaleType::Float(Dtype::Bf16) => simd.load_bf16_pairs(start.cast()),
                ScaleType::Float(Dtype::F16) => {
                    [simd.load_f16(start.cast()), simd.load_f16(start.add(2 * S::LANES).cast())]
                }
                ScaleType::Float(Dtype::F32) => [simd.load(start.cast()), simd.load(start.add(4 * S::LANES).cast())],
                ScaleType::Fp8 => [fp8_scales(simd, stored), fp8_scales(simd, &stored[S::LANES..])],
            }
        };
        let mut factors = [Factors { scale: scales[0], offset: scales[0] }; 2];
        for side in 0..2 {
            factors[side].scale = match code {
                Code::Uint4 | Code::Uint8 => scales[side],
                Code::Fp4 => {
                    simd.mul(simd.div(scales[side], simd.read(&self.divisors[side * S::LANES..])), simd.splat(4.0))
                }
                Code::Fp8 => simd.mul(scales[side], simd.splat(256.0)),
            };
            if code.has_zero_point() {
                let lowered = &piece[stored.len() + side * S::LANES..][..S::LANES];
                // SAFETY: the slice has a byte for each lane.
                let lowered = unsafe { simd.load_i8(lowered.as_ptr()) };
                factors[side].offset = simd.add(lowered, simd.splat((128 + (1 << code.bits())) as f32));
            }
        }
        factors
    }
}

#[derive(Clone, Copy)]
struct Factors<Vector> {
    scale: Vector,
    /// An integer code's zero point, plus the power of two that [`weight`] adds to the code.
    offset: Vector,
}

#[inline(always)]
fn fp8_scales<S: Simd>(simd: S, codes: &[u8]) -> S::Vector {
    let mut words = [0; VIRTUAL_LANES];
    for lane in 0..S::LANES {
        words[lane] = u32::from(codes[lane]);
    }
    // SAFETY: the array has a word for each lane.
    let words = unsafe { simd.load_words(words.as_ptr().cast()) };
    let scale = simd.splat(256.0);
    weight(simd, Code::Fp8, words, 0, Factors { scale, offset: scale })
}

/// Returns the float that has `bits`, and also the `width` bits of `words` that begin at bit `from`, moved to bit `to`.
#[inline(always)]
fn field_in<S: Simd>(simd: S, bits: u32, words: S::Ints, [from, width, to]: [u32; 3]) -> S::Vector {
    let moved = if from < to { simd.shift_left(words, to - from) } else { simd.shift_right(words, from - to) };
    let field = simd.and(moved, simd.splat_word(((1 << width) - 1) << to));
    simd.with_bits(simd.or(field, simd.splat_word(bits)))
}

/// Widens the code at `place` in each word. Codes are put straight into a float's bits, which is cheaper than a
/// conversion.
#[inline(always)]
fn weight<S: Simd>(simd: S, code: Code, words: S::Ints, place: usize, factors: Factors<S::Vector>) -> S::Vector {
    let bits = code.bits() as u32;
    let from = place as u32 * bits;
    if code.has_zero_point() {
        let raised = field_in(simd, ONE + (bits << MANTISSA_BITS), words, [from, bits, MANTISSA_BITS - bits]);
        return simd.mul(simd.sub(raised, factors.offset), factors.scale);
    }
    // The code's exponent fills the low bits of an exponent just below that of 2, which gives a quarter of an FP4 value
    // and a 256th of an FP8 one.
    let (exponent_bits, mantissa_bits) = if code == Code::Fp4 { (2, 1) } else { (4, 3) };
    let lowest = (128 - (1 << exponent_bits)) << MANTISSA_BITS;
    let as_normal = field_in(simd, lowest, words, [from, bits - 1, MANTISSA_BITS - mantissa_bits]);
    // A code whose exponent is zero has no leading one. This is its value, and it is the smaller only for such a code.
    let as_subnormal = simd.mul_add(as_normal, simd.splat(2.0), simd.splat(-2.0 * f32::from_bits(lowest)));
    let sign = field_in(simd, ONE, words, [from + bits - 1, 1, SIGN.trailing_zeros()]);
    simd.mul(simd.mul(simd.min(as_normal, as_subnormal), sign), factors.scale)
}

/// What is done with the weights of each input.
trait Sink<S: Simd> {
    fn begin_step(&mut self, step: usize);
    fn take(&mut self, simd: S, input_in_step: usize, weights: [S::Vector; 2]);
}

struct Chains<'a, S: Simd, const ROWS: usize> {
    blocks: &'a [[[f32; DEPTH_STEP]; ROWS]],
    block: &'a [[f32; DEPTH_STEP]; ROWS],
    chains: [[S::Vector; 2]; ROWS],
}

impl<S: Simd, const ROWS: usize> Sink<S> for Chains<'_, S, ROWS> {
    #[inline(always)]
    fn begin_step(&mut self, step: usize) {
        self.block = &self.blocks[step];
    }

    #[inline(always)]
    fn take(&mut self, simd: S, input_in_step: usize, weights: [S::Vector; 2]) {
        for row in 0..ROWS {
            let value = simd.splat(self.block[row][input_in_step]);
            for side in 0..2 {
                self.chains[row][side] = simd.mul_add(value, weights[side], self.chains[row][side]);
            }
        }
    }
}

struct Multiply<'a, const ROWS: usize, const CODE: usize>(Codes<'a>, &'a [f32], &'a mut TileSums);

impl<const ROWS: usize, const CODE: usize> Kernel for Multiply<'_, ROWS, CODE> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(codes, input, sums) = self;
        let blocks = input.as_chunks::<DEPTH_STEP>().0.as_chunks::<ROWS>().0;
        let mut sink = Chains::<S, ROWS> { blocks, block: &blocks[0], chains: [[simd.splat(0.0); 2]; ROWS] };
        codes.each_input::<S, CODE>(simd, &mut sink);
        for row in 0..ROWS {
            for side in 0..2 {
                simd.write(sink.chains[row][side], &mut sums[(row * 2 + side) * S::LANES..]);
            }
        }
    }
}

/// The lines of the step that is being written, and those after them.
struct Lines<'a> {
    step: &'a mut [f32],
    rest: &'a mut [f32],
}

impl<S: Simd> Sink<S> for Lines<'_> {
    #[inline(always)]
    fn begin_step(&mut self, _: usize) {
        self.step = self.rest.split_off_mut(..DEPTH_STEP * 2 * S::LANES).expect("there are lines for each step");
    }

    #[inline(always)]
    fn take(&mut self, simd: S, input_in_step: usize, weights: [S::Vector; 2]) {
        for side in 0..2 {
            simd.write(weights[side], &mut self.step[(2 * input_in_step + side) * S::LANES..]);
        }
    }
}

struct Widen<'a, const CODE: usize>(Codes<'a>, &'a mut [f32]);

impl<const CODE: usize> Kernel for Widen<'_, CODE> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        self.0.each_input::<S, CODE>(simd, &mut Lines { step: &mut [], rest: self.1 });
    }
}
