//! Multiplies rows by the weights of `--precision fast`. Each group gives an exact integer sum, and one chain of fused
//! multiply-adds combines the groups, in order.

use super::super::halves::{round_pairs, scale_for_length};
use super::super::simd::{Kernel, Simd};
use super::activations::{quantize, word};
use super::fast_panel::{Integers, LINES_OF_HALVES, UNROLLED_STEPS};
use super::stripes::Piece;
use super::tile::Tile;

/// A tile of up to this many rows is bound by memory.
const FEW_ROWS: usize = 4;

/// Returns the most rows in a tile. The float accumulators of a full tile live in memory.
pub const fn tile_rows(registers: usize, integers: Integers) -> usize {
    match integers {
        // Without an instruction that sums four byte products, each row needs more registers.
        Integers::Bytes if registers < 32 => registers / 4,
        _ => registers * 3 / 8,
    }
}

/// Lays out a tile's `rows` of `width` as `[group][row][word]`.
pub struct RoundRows<'a> {
    pub rows: &'a [f32],
    pub width: usize,
    pub integers: Integers,
    pub tile: &'a mut [u32],
}

impl Kernel for RoundRows<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        match self.integers {
            Integers::Halves => self.groups::<S, { Integers::Halves.group() }>(simd),
            Integers::Bytes => self.groups::<S, { Integers::Bytes.group() }>(simd),
        }
    }
}

impl RoundRows<'_> {
    #[inline(always)]
    fn groups<S: Simd, const GROUP: usize>(self, simd: S) {
        let count = self.rows.len() / self.width;
        let size = self.integers.row_words();
        for (index, row) in self.rows.chunks_exact(self.width).enumerate() {
            let (whole, tail) = row.as_chunks::<GROUP>();
            let mut padded = [0.0; GROUP];
            padded[..tail.len()].copy_from_slice(tail);
            for group in 0..self.width.div_ceil(GROUP) {
                let values = whole.get(group).unwrap_or(&padded);
                let words = &mut self.tile[(group * count + index) * size..][..size];
                if GROUP == Integers::Bytes.group() {
                    quantize::<S, GROUP, false>(values, S::BYTE_OFFSET.into(), words);
                } else {
                    let scale = scale_for_length(simd, values);
                    round_pairs(values, scale, words);
                    words[Integers::Halves.steps() + word::SCALE] = scale.to_bits();
                }
            }
        }
    }
}

impl Tile<'_, u32> {
    #[inline(always)]
    pub fn multiply_fast<S: Simd>(self, simd: S, integers: Integers, rows: usize) {
        macro_rules! shapes {
            ($($rows:literal)*) => {
                match (rows, integers) {
                    $(($rows, Integers::Halves) if const { $rows <= tile_rows(S::REGISTERS, Integers::Halves) } => {
                        simd.run(Shaped::<$rows, false>(self))
                    }
                    ($rows, Integers::Bytes) if const { $rows <= tile_rows(S::REGISTERS, Integers::Bytes) } => {
                        simd.run(Shaped::<$rows, true>(self))
                    })*
                    _ => unreachable!("no tile of {rows} rows"),
                }
            };
        }
        shapes!(1 2 3 4 5 6 7 8 9 10 11 12);
    }
}

struct Shaped<'a, const ROWS: usize, const BYTES: bool>(Tile<'a, u32>);

impl<const ROWS: usize, const BYTES: bool> Shaped<'_, ROWS, BYTES> {
    const INTEGERS: Integers = if BYTES { Integers::Bytes } else { Integers::Halves };

    /// Takes four steps. It is unrolled by hand, because the optimizer finds the body too large.
    #[inline(always)]
    fn steps<S: Simd>(simd: S, lines: &[u8], rows: &[u32], dots: &mut [[S::Ints; 2]; ROWS]) {
        let step_bytes = 8 * S::LANES;
        let lines = lines[..UNROLLED_STEPS * step_bytes].as_ptr();
        let rows = rows[..(ROWS - 1) * Self::INTEGERS.row_words() + UNROLLED_STEPS].as_ptr();
        // SAFETY: the slicing checks that there are lines and words for four steps.
        unsafe {
            Self::step(simd, lines, rows, dots);
            Self::step(simd, lines.add(step_bytes), rows.add(1), dots);
            Self::step(simd, lines.add(2 * step_bytes), rows.add(2), dots);
            Self::step(simd, lines.add(3 * step_bytes), rows.add(3), dots);
        }
    }

    /// Takes the steps of two pieces in turns, which an integer sum allows. Few rows wait for memory, and a core reads
    /// the two stripes faster if it changes between them at every step.
    #[inline(always)]
    fn paired_steps<S: Simd>(simd: S, pair: [Piece; 2], rows: &[u32], dots: &mut [[S::Ints; 2]; ROWS]) {
        let step_bytes = 8 * S::LANES;
        let rows = &rows[..(ROWS - 1) * Self::INTEGERS.row_words() + 2 * UNROLLED_STEPS];
        for step in 0..UNROLLED_STEPS {
            for index in 0..2 {
                pair[index].prefetch(simd, step * step_bytes, step_bytes);
                let lines = &pair[index].bytes[step * step_bytes..][..step_bytes];
                // SAFETY: the slicing checks that there are lines for this step, and words for eight steps.
                unsafe { Self::step(simd, lines.as_ptr(), rows.as_ptr().add(index * UNROLLED_STEPS + step), dots) };
            }
        }
    }

    /// # Safety
    /// A line for either side must be readable at `lines`, and a word of each row at `rows`.
    #[inline(always)]
    unsafe fn step<S: Simd>(simd: S, lines: *const u8, rows: *const u32, dots: &mut [[S::Ints; 2]; ROWS]) {
        let mut weights = [simd.splat_word(0); 2];
        for side in 0..2 {
            // SAFETY: the caller vouches for the line.
            weights[side] = unsafe {
                let line = lines.add(side * 4 * S::LANES);
                if BYTES { simd.load_words(line) } else { simd.load_halves(line) }
            };
        }
        for row in 0..ROWS {
            // SAFETY: the caller vouches for the word.
            let values = simd.splat_word(unsafe { rows.add(row * Self::INTEGERS.row_words()).read() });
            for side in 0..2 {
                dots[row][side] = if BYTES {
                    simd.dot_bytes(dots[row][side], weights[side], values)
                } else {
                    simd.dot_pairs(dots[row][side], weights[side], values)
                };
            }
        }
    }
}

impl<const ROWS: usize, const BYTES: bool> Kernel for Shaped<'_, ROWS, BYTES> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Tile { input, mut pieces, sums } = self.0;
        let steps = Self::INTEGERS.steps();
        let size = Self::INTEGERS.row_words();
        let line_bytes = 4 * S::LANES;
        let piece_bytes = Self::INTEGERS.piece_lines() * line_bytes;
        let run_bytes = LINES_OF_HALVES * line_bytes;
        let mut scale_lines: &[u8] = &[];
        sums[..ROWS * 2 * S::LANES].fill(0.0);
        for rows in input.chunks_exact(ROWS * size) {
            let mut dots = [[simd.splat_word(0); 2]; ROWS];
            if BYTES {
                for row in 0..if S::BYTE_OFFSET > 0 { ROWS } else { 0 } {
                    dots[row] = [simd.splat_word(rows[row * size + steps + word::START]); 2];
                }
                let piece = pieces.take(simd, piece_bytes);
                scale_lines = &piece.bytes[..line_bytes];
                piece.prefetch(simd, 0, line_bytes);
                for run in 0..steps / UNROLLED_STEPS {
                    let offset = line_bytes + run * run_bytes;
                    piece.prefetch(simd, offset, run_bytes);
                    Self::steps(simd, &piece.bytes[offset..], &rows[run * UNROLLED_STEPS..], &mut dots);
                }
            } else {
                if scale_lines.is_empty() {
                    let piece = pieces.take(simd, piece_bytes);
                    piece.prefetch(simd, 0, piece_bytes);
                    scale_lines = piece.bytes;
                }
                let runs = pieces.left().min(steps / UNROLLED_STEPS);
                let paired_runs = if ROWS <= FEW_ROWS { runs / 2 * 2 } else { 0 };
                for run in (0..paired_runs).step_by(2) {
                    let pair = [pieces.take(simd, piece_bytes), pieces.take(simd, piece_bytes)];
                    Self::paired_steps(simd, pair, &rows[run * UNROLLED_STEPS..], &mut dots);
                }
                // The next group's words lie in too many short runs for the hardware to prefetch them.
                let next_group = rows.as_ptr_range().end.cast::<u8>();
                let bytes_in_run = size_of_val(rows).div_ceil(steps / UNROLLED_STEPS);
                for run in paired_runs..runs {
                    simd.prefetch_lines(next_group.wrapping_add(run * bytes_in_run), bytes_in_run);
                    let piece = pieces.take(simd, piece_bytes);
                    piece.prefetch(simd, 0, piece_bytes);
                    Self::steps(simd, piece.bytes, &rows[run * UNROLLED_STEPS..], &mut dots);
                }
            }
            let header = scale_lines[..line_bytes].as_ptr().cast::<u16>();
            scale_lines = &scale_lines[line_bytes..];
            // SAFETY: the header has a 16-bit scale for each lane of either side.
            let scales = unsafe {
                if BYTES {
                    [simd.load_f16(header), simd.load_f16(header.add(S::LANES))]
                } else {
                    simd.load_bf16_pairs(header)
                }
            };
            // Without `black_box`, the optimizer keeps a second copy of the accumulators and spills it.
            let chains = &mut std::hint::black_box(&mut *sums)[..];
            for row in 0..ROWS {
                let of_row = simd.splat(f32::from_bits(rows[row * size + steps + word::SCALE]));
                for side in 0..2 {
                    let chain = &mut chains[(row * 2 + side) * S::LANES..];
                    let scale = simd.mul(scales[side], of_row);
                    simd.write(simd.mul_add(simd.to_floats(dots[row][side]), scale, simd.read(chain)), chain);
                }
            }
        }
    }
}
