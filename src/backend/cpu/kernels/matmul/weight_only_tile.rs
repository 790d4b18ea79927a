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
const HALF_BITS: u32 = 16;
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
    ($code:expr, $simd:ident, $kernel:ident $(<$($size:literal),*>)? ($($field:expr),*)) => {
        match $code {
            Code::Uint4 => $simd.run($kernel::<$($($size,)*)? 0>($($field),*)),
            Code::Uint8 => $simd.run($kernel::<$($($size,)*)? 1>($($field),*)),
            Code::Fp4 => $simd.run($kernel::<$($($size,)*)? 2>($($field),*)),
            Code::Fp8 => $simd.run($kernel::<$($($size,)*)? 3>($($field),*)),
        }
    };
}

/// Multiplies one row by two panels, whose sums follow each other. With one panel, a row has so few chains that each
/// addition would wait for the one before.
#[inline(always)]
pub fn multiply_pair<S: Simd>(simd: S, pair: [Codes; 2], row: &[f32], sums: &mut TileSums) {
    for_code!(pair[0].panel.format.code, simd, Multiply < 1, 2 > (pair, row, sums))
}

/// Passes each panel's weights for each input to `sink`, in the order of the inputs.
#[inline(always)]
fn each_input<S: Simd, const PANELS: usize, const CODE: usize>(
    simd: S,
    mut panels: [Codes; PANELS],
    sink: &mut impl Sink<S>,
) {
    let Codes { panel: layout, steps, .. } = panels[0];
    let code = const { CODES[CODE] };
    let line_bytes = 4 * S::LANES;
    let codes_in_word = 32 / code.bits();
    let step_bytes = 2 * line_bytes * DEPTH_STEP / codes_in_word;
    let codes_at = layout.codes_at(S::LANES);
    for first_step in (0..steps).step_by(layout.steps) {
        let pieces = panels.each_mut().map(|codes| codes.pieces.take(simd, layout.piece_bytes(S::LANES)));
        let mut factors = [[Factors::of_scale(simd.splat(0.0)); 2]; PANELS];
        for panel in 0..PANELS {
            pieces[panel].prefetch(simd, 0, codes_at);
            factors[panel] = panels[panel].factors::<S, CODE>(simd, pieces[panel].bytes);
        }
        for step in 0..layout.steps.min(steps - first_step) {
            let offset = codes_at + step * step_bytes;
            let mut lines: [&[u8]; PANELS] = [&[]; _];
            for panel in 0..PANELS {
                pieces[panel].prefetch(simd, offset, step_bytes);
                lines[panel] = &pieces[panel].bytes[offset..][..step_bytes];
            }
            sink.begin_step(first_step + step);
            for word in 0..DEPTH_STEP / codes_in_word {
                let mut words = [[simd.splat_word(0); 2]; PANELS];
                for panel in 0..PANELS {
                    let line = lines[panel][2 * word * line_bytes..][..2 * line_bytes].as_ptr();
                    // SAFETY: the slice has a line for each side.
                    words[panel] = unsafe { [simd.load_words(line), simd.load_words(line.add(line_bytes))] };
                }
                macro_rules! places {
                    ($($place:literal)*) => {$(
                        for panel in 0..if $place < codes_in_word { PANELS } else { 0 } {
                            let first = weight(simd, code, words[panel][0], $place, factors[panel][0]);
                            let second = weight(simd, code, words[panel][1], $place, factors[panel][1]);
                            sink.take(simd, panel, word * codes_in_word + $place, [first, second]);
                        }
                    )*};
                }
                places!(0 1 2 3 4 5 6 7);
            }
        }
    }
}

impl Codes<'_> {
    /// Multiplies one tile of `rows`, which is laid out as for the float tiles.
    #[inline(always)]
    pub fn multiply<S: Simd>(self, simd: S, input: &[f32], rows: usize, sums: &mut TileSums) {
        macro_rules! shapes {
            ($($rows:literal)*) => {
                match rows {
                    $($rows if const { $rows <= tile_rows(S::REGISTERS) } => {
                        for_code!(self.panel.format.code, simd, Multiply<$rows, 1>([self], input, sums))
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
        let mut factors = [Factors::of_scale(scales[0]); 2];
        for side in 0..2 {
            let scale = match code {
                Code::Uint4 | Code::Uint8 => scales[side],
                Code::Fp4 => {
                    simd.mul(simd.div(scales[side], simd.read(&self.divisors[side * S::LANES..])), simd.splat(4.0))
                }
                Code::Fp8 => simd.mul(scales[side], simd.splat(256.0)),
            };
            factors[side] = Factors::of_scale(scale);
            if code.has_zero_point() {
                let lowered = &piece[stored.len() + side * S::LANES..][..S::LANES];
                // SAFETY: the slice has a byte for each lane.
                let lowered = unsafe { simd.load_i8(lowered.as_ptr()) };
                factors[side].offset = simd.mul(simd.sub(simd.splat(-128.0), lowered), scale);
                for place in 1..HALF_BITS as usize / code.bits() {
                    factors[side].scales[place] =
                        simd.mul(scale, simd.splat(1.0 / (1 << (place * code.bits())) as f32));
                }
            }
        }
        factors
    }
}

#[derive(Clone, Copy)]
struct Factors<Vector> {
    /// The scale for each place in half a word. That of an integer code is divided by the value of the code's lowest bit.
    scales: [Vector; 4],
    /// The weight of an integer code of zero.
    offset: Vector,
}

impl<Vector: Copy> Factors<Vector> {
    #[inline(always)]
    fn of_scale(scale: Vector) -> Self {
        Self { scales: [scale; _], offset: scale }
    }
}

#[inline(always)]
fn fp8_scales<S: Simd>(simd: S, codes: &[u8]) -> S::Vector {
    let mut words = [0; VIRTUAL_LANES];
    for lane in 0..S::LANES {
        words[lane] = u32::from(codes[lane]);
    }
    // SAFETY: the array has a word for each lane.
    let words = unsafe { simd.load_words(words.as_ptr().cast()) };
    weight(simd, Code::Fp8, words, 0, Factors::of_scale(simd.splat(256.0)))
}

/// Returns the float that has `bits`, and also the `width` bits of `words` that begin at bit `from`, moved to bit `to`.
#[inline(always)]
fn field_in<S: Simd>(simd: S, bits: u32, words: S::Ints, [from, width, to]: [u32; 3]) -> S::Vector {
    let moved = if from < to { simd.shift_left(words, to - from) } else { simd.shift_right(words, from - to) };
    let field = simd.and(moved, simd.splat_word(((1 << width) - 1) << to));
    simd.with_bits(simd.or(field, simd.splat_word(bits)))
}

/// Widens the code at `place` in each word.
#[inline(always)]
fn weight<S: Simd>(simd: S, code: Code, words: S::Ints, place: usize, factors: Factors<S::Vector>) -> S::Vector {
    let bits = code.bits() as u32;
    let from = place as u32 * bits;
    if code.has_zero_point() {
        // A code is converted where it lies, so only the word's high half is shifted, once for all its codes.
        let in_half = from % HALF_BITS;
        let half = simd.shift_right(words, from - in_half);
        let field = simd.to_floats(simd.and(half, simd.splat_word(((1 << bits) - 1) << in_half)));
        return simd.mul_add(field, factors.scales[(in_half / bits) as usize], factors.offset);
    }
    // The code's exponent fills the low bits of an exponent just below that of 2, which gives a quarter of an FP4 value
    // and a 256th of an FP8 one.
    let (exponent_bits, mantissa_bits) = if code == Code::Fp4 { (2, 1) } else { (4, 3) };
    let lowest = (128 - (1 << exponent_bits)) << MANTISSA_BITS;
    let as_normal = field_in(simd, lowest, words, [from, bits - 1, MANTISSA_BITS - mantissa_bits]);
    // A code whose exponent is zero has no leading one. This is its value, and it is the smaller only for such a code.
    let as_subnormal = simd.mul_add(as_normal, simd.splat(2.0), simd.splat(-2.0 * f32::from_bits(lowest)));
    let sign = field_in(simd, ONE, words, [from + bits - 1, 1, SIGN.trailing_zeros()]);
    simd.mul(simd.mul(simd.min(as_normal, as_subnormal), sign), factors.scales[0])
}

/// What is done with the weights of each input.
trait Sink<S: Simd> {
    fn begin_step(&mut self, step: usize);
    fn take(&mut self, simd: S, panel: usize, input_in_step: usize, weights: [S::Vector; 2]);
}

struct Chains<'a, S: Simd, const ROWS: usize, const PANELS: usize> {
    blocks: &'a [[[f32; DEPTH_STEP]; ROWS]],
    block: &'a [[f32; DEPTH_STEP]; ROWS],
    chains: [[[S::Vector; 2]; ROWS]; PANELS],
}

impl<S: Simd, const ROWS: usize, const PANELS: usize> Sink<S> for Chains<'_, S, ROWS, PANELS> {
    #[inline(always)]
    fn begin_step(&mut self, step: usize) {
        self.block = &self.blocks[step];
    }

    #[inline(always)]
    fn take(&mut self, simd: S, panel: usize, input_in_step: usize, weights: [S::Vector; 2]) {
        for row in 0..ROWS {
            let value = simd.splat(self.block[row][input_in_step]);
            for side in 0..2 {
                self.chains[panel][row][side] = simd.mul_add(value, weights[side], self.chains[panel][row][side]);
            }
        }
    }
}

struct Multiply<'a, const ROWS: usize, const PANELS: usize, const CODE: usize>(
    [Codes<'a>; PANELS],
    &'a [f32],
    &'a mut TileSums,
);

impl<const ROWS: usize, const PANELS: usize, const CODE: usize> Kernel for Multiply<'_, ROWS, PANELS, CODE> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(panels, input, sums) = self;
        let blocks = input.as_chunks::<DEPTH_STEP>().0.as_chunks::<ROWS>().0;
        let mut sink =
            Chains::<S, ROWS, PANELS> { blocks, block: &blocks[0], chains: [[[simd.splat(0.0); 2]; ROWS]; PANELS] };
        each_input::<S, PANELS, CODE>(simd, panels, &mut sink);
        for panel in 0..PANELS {
            for row in 0..ROWS {
                for side in 0..2 {
                    simd.write(
                        sink.chains[panel][row][side],
                        &mut sums[((panel * ROWS + row) * 2 + side) * S::LANES..],
                    );
                }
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
    fn take(&mut self, simd: S, _: usize, input_in_step: usize, weights: [S::Vector; 2]) {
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
        each_input::<S, 1, CODE>(simd, [self.0], &mut Lines { step: &mut [], rest: self.1 });
    }
}
