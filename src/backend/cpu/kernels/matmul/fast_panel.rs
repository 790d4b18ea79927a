//! A panel of weights for `--precision fast`, whose lines the integer instructions take as they lie.
//!
//! Each group of inputs has a line with every column's 16-bit scale. Then each step has a line for either side, with a
//! word of integers for each lane.

use half::f16;

use super::super::halves::{round_pairs, scale_for_length};
use super::super::simd::{Isa, Kernel, Simd};
use super::activations::word;
use crate::tensor::{Quant, QuantBlock, Quantization, StoredTensor};

/// A tile takes this many steps at a time, so inputs are padded with zeros to fill them.
pub const UNROLLED_STEPS: usize = 4;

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

    pub fn panel_bytes(self, inputs: usize, lanes: usize) -> usize {
        (inputs.div_ceil(self.group()) + 2 * self.padded(inputs) / self.per_word()) * 4 * lanes
    }

    fn group_bytes(self, lanes: usize) -> usize {
        self.panel_bytes(self.group(), lanes)
    }

    /// Returns the offset of a column's scale in its group.
    fn scale_at(self, lanes: usize, column: usize) -> usize {
        if self == Self::Halves { 4 * (column % lanes) + 2 * (column / lanes) } else { 2 * column }
    }
}

/// Fills a panel. `rows` gives the stored row of each column. For bytes it must be Q8_0, unless `quantization` is given.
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
        let (mut values, mut block, mut words) = (Vec::new(), QuantBlock::default(), [0; Integers::Halves.steps()]);
        for (column, row) in rows.iter().enumerate() {
            let Some((tensor, row)) = *row else { continue };
            if integers == Integers::Halves || quantization.is_some() {
                values.resize(integers.padded(tensor.columns), 0.0);
                tensor.read_row(row, &mut values);
            }
            for (index, group) in panel.chunks_mut(integers.group_bytes(S::LANES)).enumerate() {
                let scale = if integers == Integers::Halves {
                    let values = values.chunks(integers.group()).nth(index).expect("the panel has the row's groups");
                    let scale = scale_for_length(simd, values);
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
                group[integers.scale_at(S::LANES, column)..][..2].copy_from_slice(&scale.to_le_bytes());
                let steps = group[4 * S::LANES..].as_chunks_mut::<4>().0.chunks_exact_mut(2 * S::LANES);
                steps.zip(words).for_each(|(lines, word)| lines[column] = word.to_le_bytes());
            }
        }
    }
}

pub fn read_column(integers: Integers, isa: Isa, panel: &[u8], column: usize, out: &mut [f32]) {
    let (lanes, offset) = (isa.lanes(), isa.byte_offset());
    for (group, out) in panel.chunks(integers.group_bytes(lanes)).zip(out.chunks_mut(integers.group())) {
        let half_at = |place: usize| u16::from_le_bytes([group[place], group[place + 1]]);
        let scale = half_at(integers.scale_at(lanes, column));
        for (input, value) in out.iter_mut().enumerate() {
            let word = 4 * ((1 + input / integers.per_word() * 2) * lanes + column);
            *value = match integers {
                Integers::Halves => {
                    f32::from_bits(u32::from(scale) << 16) * f32::from(half_at(word + input % 2 * 2) as i16)
                }
                Integers::Bytes => f16::from_bits(scale).to_f32() * f32::from((group[word + input % 4] ^ offset) as i8),
            };
        }
    }
}
