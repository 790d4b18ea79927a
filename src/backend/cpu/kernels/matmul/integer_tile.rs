//! Multiplies rows by quantized weights. Each group gives an exact integer sum, and one chain of fused multiply-adds
//! combines the groups, in order.

use super::super::simd::{Kernel, Simd};
use super::activations::{steps, word};
use super::quant_panel::QuantPanel;
use super::stripes::Piece;
use super::tile::Tile;
use crate::tensor::{Quant, QuantShape};

/// Returns the most rows in a tile, which is lower for narrow codes because unpacking them takes more registers. The
/// float accumulators of a full tile live in memory.
pub const fn tile_rows(registers: usize, shape: QuantShape) -> usize {
    if shape.bits == 8 { registers * 5 / 16 } else { registers / 4 }
}

impl Tile<'_, u32> {
    #[inline(always)]
    pub fn multiply<S: Simd>(self, simd: S, quant: Quant, rows: usize) {
        macro_rules! types {
            ($($index:literal)*) => {
                match quant {
                    $(_ if quant == Quant::ALL[$index] => self.of_type::<S, $index>(simd, rows),)*
                    _ => unreachable!("no tile for {quant:?}"),
                }
            };
        }
        types!(0 1 2 3 4 5 6 7 8 9 10 11 12);
    }

    #[inline(always)]
    fn of_type<S: Simd, const QUANT: usize>(self, simd: S, rows: usize) {
        macro_rules! shapes {
            ($($rows:literal)*) => {
                match rows {
                    $($rows if const { $rows <= tile_rows(S::REGISTERS, Quant::ALL[QUANT].shape()) } => {
                        simd.run(Shaped::<$rows, QUANT>(self))
                    })*
                    _ => unreachable!("no tile of {rows} rows"),
                }
            };
        }
        shapes!(1 2 3 4 5 6 7 8 9 10);
    }
}

/// A tile whose row count and weight type are known at compile time. `QUANT` is an index into [`Quant::ALL`].
struct Shaped<'a, const ROWS: usize, const QUANT: usize>(Tile<'a, u32>);

type Factors<S> = [[<S as Simd>::Vector; 2]; 2];

/// A place in the piece that holds a block.
#[derive(Clone, Copy)]
struct Cursor<'a> {
    piece: &'a Piece<'a>,
    offset: usize,
}

impl Cursor<'_> {
    #[inline(always)]
    fn take(&mut self, bytes: usize) -> *const u8 {
        self.offset += bytes;
        self.piece.bytes.as_ptr().wrapping_add(self.offset - bytes)
    }

    /// Reads the scale of each side and then the minimum of each side. These are a block's factors or, if `of_block`
    /// holds those, the factors of one of its groups.
    ///
    /// # Safety
    /// The cursor must be at the header of such a block or group.
    #[inline(always)]
    unsafe fn factors<S: Simd>(&mut self, simd: S, has_min: bool, of_block: Option<Factors<S>>) -> Factors<S> {
        let mut factors = [[simd.splat(0.0); 2]; 2];
        for kind in 0..1 + usize::from(has_min) {
            for side in 0..2 {
                // SAFETY: the caller vouches for the header, which has a vector for each factor and side.
                factors[kind][side] = unsafe {
                    match of_block {
                        None => simd.load_f16(self.take(2 * S::LANES).cast()),
                        Some(of_block) => simd.mul(of_block[kind][side], simd.load_i8(self.take(S::LANES))),
                    }
                };
            }
        }
        factors
    }

    /// Returns each row's dot product with one group of codes, after their centre is subtracted.
    ///
    /// # Safety
    /// The cursor must be at the lines of a group.
    #[inline(always)]
    unsafe fn dots<S: Simd, const ROWS: usize, const QUANT: usize>(
        &mut self,
        simd: S,
        rows: &[u32],
    ) -> [[S::Ints; 2]; ROWS] {
        let shape = const { Quant::ALL[QUANT].shape() };
        let bits = shape.bits;
        let steps = steps(shape);
        let line_bytes = 4 * S::LANES;
        let size = steps + word::COUNT;
        let mut dots = [[simd.splat_word(0); 2]; ROWS];
        let mut low_bits = dots[0];
        for row in 0..if shape.is_wide() { 0 } else { ROWS } {
            dots[row] = [simd.splat_word(rows[row * size + steps + word::START]); 2];
        }
        for side in 0..if bits == 5 || bits == 6 { 2 } else { 0 } {
            // SAFETY: these two lines begin the group.
            low_bits[side] = unsafe { simd.load_words(self.take(line_bytes)) };
        }
        // The loop is unrolled by hand, because the optimizer finds its body too large.
        for first in (0..steps).step_by(4) {
            self.piece.prefetch(simd, self.offset, if shape.table.is_some() { 2 } else { 4 } * line_bytes);
            // SAFETY: the group has a line for each step, or with a table for every two.
            unsafe {
                self.step::<S, ROWS, QUANT>(simd, &rows[first..], false, &mut low_bits, &mut dots);
                self.step::<S, ROWS, QUANT>(simd, &rows[first + 1..], true, &mut low_bits, &mut dots);
                self.step::<S, ROWS, QUANT>(simd, &rows[first + 2..], false, &mut low_bits, &mut dots);
                self.step::<S, ROWS, QUANT>(simd, &rows[first + 3..], true, &mut low_bits, &mut dots);
            }
        }
        dots
    }

    /// # Safety
    /// The cursor must be at a line of codes.
    #[inline(always)]
    unsafe fn step<S: Simd, const ROWS: usize, const QUANT: usize>(
        &mut self,
        simd: S,
        rows: &[u32],
        is_odd: bool,
        low_bits: &mut [S::Ints; 2],
        dots: &mut [[S::Ints; 2]; ROWS],
    ) {
        let shape = const { Quant::ALL[QUANT].shape() };
        let bits = shape.bits;
        let extra = (shape.bits - 4) as u32;
        let size = steps(shape) + word::COUNT;
        let line = self.take(if shape.table.is_some() && !is_odd { 0 } else { 4 * S::LANES });
        let codes = if let Some(table) = shape.table {
            // SAFETY: the caller vouches for the line.
            unsafe { simd.load_table_pairs(line, if is_odd { 4 } else { 0 }, table) }
        } else if bits == 8 {
            // SAFETY: the caller vouches for the line.
            unsafe { simd.load_pairs(line) }
        } else {
            // SAFETY: the caller vouches for the line.
            let nibbles = unsafe { simd.load_words(line) };
            let mut codes = [simd.shift_left(nibbles, extra), simd.shift_right(nibbles, 4 - extra)];
            for side in 0..2 {
                codes[side] = simd.and(codes[side], simd.splat_word(0x0f0f_0f0f << extra));
                if bits > 4 {
                    let low = simd.and(low_bits[side], simd.splat_word(0x0101_0101 * ((1 << extra) - 1)));
                    codes[side] = simd.or(codes[side], low);
                    low_bits[side] = simd.shift_right(low_bits[side], extra);
                }
            }
            codes
        };
        for row in 0..ROWS {
            let values = simd.splat_word(rows[row * size]);
            for side in 0..2 {
                dots[row][side] = if shape.is_wide() {
                    simd.dot_pairs(dots[row][side], codes[side], values)
                } else {
                    simd.dot_quads(dots[row][side], codes[side], values)
                };
            }
        }
    }
}

impl<const ROWS: usize, const QUANT: usize> Kernel for Shaped<'_, ROWS, QUANT> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Tile { input, mut pieces, sums } = self.0;
        let shape = const { Quant::ALL[QUANT].shape() };
        let (steps, size) = (steps(shape), steps(shape) + word::COUNT);
        let layout = const { QuantPanel::new(Quant::ALL[QUANT], S::LANES) };
        assert!(input.len() == pieces.left() * shape.groups() * ROWS * size);
        sums[..ROWS * 2 * S::LANES].fill(0.0);
        for block in input.chunks_exact(shape.groups() * ROWS * size) {
            let piece = &pieces.take(simd, layout.block_bytes());
            let mut cursor = Cursor { piece, offset: 0 };
            piece.prefetch(simd, 0, 1);
            // SAFETY: the piece has the block, whose parts are read in the order of `QuantPanel`.
            let of_block = unsafe { cursor.factors(simd, shape.has_min, None) };
            for rows in block.chunks_exact(ROWS * size) {
                // Factors are read after the dot products, which need all the registers.
                let mut header = cursor;
                let has_low_bits = shape.bits == 5 || shape.bits == 6;
                piece.prefetch(
                    simd,
                    cursor.offset,
                    layout.group_header_bytes() + if has_low_bits { 8 * S::LANES } else { 0 },
                );
                cursor.take(layout.group_header_bytes());
                // SAFETY: the piece has this group; the cursors are at its lines and its header.
                let (dots, [scales, mins]) = unsafe {
                    let dots = cursor.dots::<S, ROWS, QUANT>(simd, rows);
                    (
                        dots,
                        if shape.groups() > 1 { header.factors(simd, shape.has_min, Some(of_block)) } else { of_block },
                    )
                };
                // Without `black_box`, the optimizer keeps a second copy of the accumulators and spills it.
                let chains = &mut std::hint::black_box(&mut *sums)[..];
                for side in 0..2 {
                    let at_centre = simd.sub(simd.mul(scales[side], simd.splat(shape.centre() as f32)), mins[side]);
                    for row in 0..ROWS {
                        let words = &rows[row * size + steps..];
                        let chain = &mut chains[(row * 2 + side) * S::LANES..];
                        let dot = if shape.is_wide() { dots[row][side] } else { simd.quad_totals(dots[row][side]) };
                        let scale = simd.mul(scales[side], simd.splat(f32::from_bits(words[word::SCALE])));
                        let mut sum = simd.mul_add(simd.to_floats(dot), scale, simd.read(chain));
                        if shape.has_min {
                            sum = simd.mul_add(simd.splat(f32::from_bits(words[word::TOTAL])), at_centre, sum);
                        }
                        simd.write(sum, chain);
                    }
                }
            }
        }
    }
}
