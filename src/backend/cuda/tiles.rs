//! The formats of a matrix's tiles, and the code that packs quantized tiles. `operands.cuh` describes the layout.

use half::f16;

use crate::tensor::{Encoding, Quant, QuantBlock, Quantization, StoredTensor};

/// A tile has this many outputs, and a step this many inputs.
pub const TILE: usize = 64;
pub const STEP: usize = 64;
/// The number of inputs that share a scale.
const BLOCK: usize = 32;
const CODE_WORDS: usize = 4 * 128;

/// The order must match `Format` in `operands.cuh`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    F16,
    Q8_0,
    Q4_0,
    Mxfp4,
}

impl Format {
    pub fn of(quant: Quant) -> Option<Self> {
        match quant {
            Quant::Q8_0 => Some(Self::Q8_0),
            Quant::Q4_0 => Some(Self::Q4_0),
            Quant::Mxfp4 => Some(Self::Mxfp4),
            _ => None,
        }
    }

    /// Returns the size of one step of a tile, in words.
    pub fn tile_words(self) -> usize {
        match self {
            Self::F16 => TILE * STEP / 2,
            Self::Q8_0 => 2 * CODE_WORDS + TILE,
            Self::Q4_0 | Self::Mxfp4 => CODE_WORDS + TILE,
        }
    }
}

/// One output's weights, as a code for each input and a scale for each block, padded to whole steps.
#[derive(Default)]
pub struct QuantizedRow {
    codes: Vec<u8>,
    scales: Vec<f32>,
    values: Vec<f32>,
}

impl QuantizedRow {
    /// Reads and quantizes one row. If `quantization` is `None`, the tensor's own quantized blocks are used.
    pub fn read(&mut self, tensor: StoredTensor, row: usize, quantization: Option<Quantization>) {
        let Self { codes, scales, values } = self;
        let mut block = QuantBlock::default();
        let length = tensor.columns.next_multiple_of(STEP);
        codes.clear();
        scales.clear();
        let mut push = |block: &QuantBlock| {
            codes.extend(&block.codes[..BLOCK]);
            scales.push(block.scale.to_f32());
        };
        if let (None, Encoding::Blocks(quant)) = (quantization, tensor.encoding) {
            for bytes in tensor.row_bytes(row).chunks_exact(quant.shape().stored_bytes) {
                block.read(quant, bytes);
                push(&block);
            }
        } else if let Some(quantization) = quantization {
            values.resize(length, 0.0);
            tensor.read_row(row, values);
            for values in values.as_chunks().0 {
                quantization.quantize(values, &mut block);
                push(&block);
            }
        }
        codes.resize(length, 0);
        scales.resize(length / BLOCK, 0.0);
    }

    /// Writes the row as output number `output` of a tile, whose `steps` must have been zeroed. Returns the output's
    /// scale.
    pub fn write(&self, format: Format, output: usize, steps: &mut [u32]) -> f32 {
        // We shift the scales so that the largest has the exponent `wanted`, at which its product with any decoded code
        // still fits in an f16. The kernel decodes an MXFP4 code as 2^-15 times the integer that the scales assume.
        let (wanted, of_codes) = if format == Format::Mxfp4 { (15, 15) } else { (7, 0) };
        let largest = self.scales.iter().filter(|scale| scale.is_normal()).map(|&scale| libm::ilogbf(scale)).max();
        let shift = wanted - largest.unwrap_or(wanted);
        let factor = libm::ldexpf(1.0, shift);
        // The output's weights are spread over four threads. Each holds two pairs out of every 16 inputs.
        let first_thread = output / 16 * 32 + output % 8 * 4;
        let is_second = output / 8 % 2;
        let blocks = self.codes.chunks_exact(STEP).zip(self.scales.chunks_exact(STEP / BLOCK));
        for (tile, (codes, scales)) in steps.chunks_exact_mut(format.tile_words()).zip(blocks) {
            for (index, pair) in codes.as_chunks::<2>().0.iter().enumerate() {
                let part = index / 8;
                let half = index / 4 % 2;
                let thread = first_thread + index % 4;
                let pair = u32::from(pair[0]) | u32::from(pair[1]) << 16;
                if format == Format::Q8_0 {
                    tile[part / 2 * CODE_WORDS + 4 * thread + part % 2 * 2 + half] |= pair << (8 * is_second);
                } else {
                    tile[4 * thread + part] |= pair << (4 * (2 * half + is_second));
                }
            }
            for (word, scale) in tile[format.tile_words() - TILE + first_thread / 2..].iter_mut().zip(scales) {
                *word |= u32::from(f16::from_f32(scale * factor).to_bits()) << (16 * is_second);
            }
        }
        libm::ldexpf(1.0, of_codes - shift)
    }
}
