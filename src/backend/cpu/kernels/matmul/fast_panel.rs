//! A panel of weights for `--precision fast`, laid out so that the integer instructions need no unpacking.
//!
//! A step multiplies one word of each row. It has one line for each side of the panel, with a word of integers for each
//! lane. Each group of inputs also has a line with every column's 16-bit scale. With 8-bit integers, a piece holds one
//! group's scales and then its steps. With 16-bit integers, a piece holds either four steps or the scales of the next
//! eight groups.

use half::f16;

use super::super::halves::{round_pairs, scale_for_weights};
use super::super::simd::{Isa, Kernel, Simd};
use super::activations::word;
use super::stripes::PanelSize;
use crate::tensor::{Quant, QuantBlock, Quantization, StoredTensor};

/// A tile takes this many steps at a time, so inputs are padded with zeros to fill them.
pub const UNROLLED_STEPS: usize = 4;
pub const LINES_OF_HALVES: usize = 2 * UNROLLED_STEPS;

/// The integers that weights and rows are rounded to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Integers {
    /// 16 bits, for float weights. The scales are bf16, with the sides interleaved.
    Halves,
    /// 8 bits, for Q8_0 weights, which keep their codes and their f16 scales.
    Bytes,
}

impl Integers {
    /// Returns the number of inputs that share a scale. The last group of halves may be shorter.
    pub const fn group(self) -> usize {
        match self {
            Self::Halves => 128,
            Self::Bytes => 32,
        }
    }

    pub const fn per_word(self) -> usize {
        match self {
            Self::Halves => 2,
            Self::Bytes => 4,
        }
    }

    pub const fn steps(self) -> usize {
        self.group() / self.per_word()
    }

    /// Returns the number of words that each group of a row takes: its integers, and those of [`word`].
    pub const fn row_words(self) -> usize {
        self.steps() + word::COUNT
    }

    pub fn padded(self, inputs: usize) -> usize {
        inputs.next_multiple_of(if self == Self::Bytes { self.group() } else { UNROLLED_STEPS * self.per_word() })
    }

    pub const fn piece_lines(self) -> usize {
        match self {
            Self::Halves => LINES_OF_HALVES,
            Self::Bytes => 1 + 2 * self.steps(),
        }
    }

    pub fn panel_size(self, inputs: usize, lanes: usize) -> PanelSize {
        let groups = inputs.div_ceil(self.group());
        let steps = self.padded(inputs) / self.per_word();
        let pieces =
            if self == Self::Bytes { groups } else { groups.div_ceil(LINES_OF_HALVES) + steps / UNROLLED_STEPS };
        PanelSize { pieces, piece_bytes: self.piece_lines() * 4 * lanes }
    }

    /// Returns two byte offsets in a panel: that of a column's scale in `group`, and that of its first word in `group`.
    fn places(self, lanes: usize, group: usize, column: usize) -> (usize, usize) {
        let step_lines = group * 2 * self.steps();
        let (scale_line, in_line, first_line) = match self {
            Self::Bytes => (step_lines + group, 2 * column, step_lines + group + 1),
            Self::Halves => {
                let sharing = group / LINES_OF_HALVES * LINES_OF_HALVES;
                let in_line = 4 * (column % lanes) + 2 * (column / lanes);
                (sharing * 2 * self.steps() + group, in_line, step_lines + sharing + LINES_OF_HALVES)
            }
        };
        (4 * lanes * scale_line + in_line, 4 * (lanes * first_line + column))
    }
}

/// Fills a panel. `rows` gives the stored row of each column. For [`Integers::Bytes`], the rows must be Q8_0 unless
/// `quantization` is given.
pub struct FillPanel<'a> {
    pub integers: Integers,
    pub rows: &'a [Option<(StoredTensor<'a>, usize)>],
    pub quantization: Option<Quantization>,
    pub panel: &'a mut [u8],
}

impl Kernel for FillPanel<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { integers, rows, quantization, panel } = self;
        let mut values = Vec::new();
        let mut block = QuantBlock::default();
        let mut words = [0; Integers::Halves.steps()];
        for (column, row) in rows.iter().enumerate() {
            let Some((tensor, row)) = *row else { continue };
            if integers == Integers::Halves || quantization.is_some() {
                values.resize(integers.padded(tensor.columns), 0.0);
                tensor.read_row(row, &mut values);
            }
            for index in 0..tensor.columns.div_ceil(integers.group()) {
                let scale = if integers == Integers::Halves {
                    let values = values.chunks(integers.group()).nth(index).expect("the panel has the row's groups");
                    let scale = scale_for_weights::<S, { Integers::Halves.group() }>(simd, values);
                    round_pairs(values, scale, &mut words);
                    (scale.to_bits() >> 16) as u16
                } else {
                    let size = Quant::Q8_0.shape().stored_bytes;
                    match quantization {
                        Some(quantization) => quantization.quantize(&values.as_chunks().0[index], &mut block),
                        None => block.read(Quant::Q8_0, &tensor.row_bytes(row)[index * size..][..size]),
                    }
                    for (word, codes) in words.iter_mut().zip(&block.codes.as_chunks().0[..integers.steps()]) {
                        *word = u32::from_le_bytes(*codes) ^ u32::from_le_bytes([0x80 ^ S::BYTE_OFFSET; 4]);
                    }
                    block.scale.to_bits()
                };
                let (scale_at, first) = integers.places(S::LANES, index, column);
                panel[scale_at..][..2].copy_from_slice(&scale.to_le_bytes());
                let places = panel[first..].as_chunks_mut::<4>().0.iter_mut().step_by(2 * S::LANES);
                places.zip(&words[..integers.steps()]).for_each(|(place, word)| *place = word.to_le_bytes());
            }
        }
    }
}

pub fn read_column(integers: Integers, isa: Isa, panel: &[u8], column: usize, out: &mut [f32]) {
    let lanes = isa.lanes();
    let offset = isa.byte_offset();
    let half_at = |place: usize| u16::from_le_bytes([panel[place], panel[place + 1]]);
    for (group, out) in out.chunks_mut(integers.group()).enumerate() {
        let (scale_at, first) = integers.places(lanes, group, column);
        let scale = half_at(scale_at);
        for (input, value) in out.iter_mut().enumerate() {
            let word = first + input / integers.per_word() * 8 * lanes;
            *value = match integers {
                Integers::Halves => {
                    f32::from_bits(u32::from(scale) << 16) * f32::from(half_at(word + input % 2 * 2) as i16)
                }
                Integers::Bytes => f16::from_bits(scale).to_f32() * f32::from((panel[word + input % 4] ^ offset) as i8),
            };
        }
    }
}
