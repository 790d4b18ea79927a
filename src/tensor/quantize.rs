//! Quantizes weights at load, to the same codes that GGUF's converters give.

use half::f16;

use super::quant::{Quant, QuantBlock};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Quantization {
    #[value(name = "q8_0")]
    Q8_0,
    #[value(name = "q4_0")]
    Q4_0,
    #[value(name = "q4_k")]
    Q4K,
}

impl Quantization {
    /// Returns true for the tensors that are most sensitive to quantization error. `q4_k` gives them more bits, as a
    /// Q4_K_M file does in half of its layers.
    pub fn is_sensitive(name: &str) -> bool {
        name.contains("v_proj") && !name.contains("qkv_proj") || name.contains("down_proj")
    }

    /// Returns the quantized type to use for a matrix with this many `columns`.
    pub fn quant(self, columns: usize, is_sensitive: bool) -> Quant {
        // As in GGUF files, a row length that is not a multiple of the K block size falls back to a type with smaller
        // blocks.
        match (self, columns.is_multiple_of(Quant::Q4K.shape().block), is_sensitive) {
            (Self::Q8_0, ..) | (Self::Q4K, false, true) => Quant::Q8_0,
            (Self::Q4_0, ..) => Quant::Q4_0,
            (Self::Q4K, true, false) => Quant::Q4K,
            (Self::Q4K, true, true) => Quant::Q6K,
            (Self::Q4K, false, false) => Quant::Q5_0,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Q8_0 => "q8_0",
            Self::Q4_0 => "q4_0",
            Self::Q4K => "q4_k",
        }
    }

    /// Quantizes one block of Q8_0 or Q4_0. A NaN among the values makes the scale NaN.
    pub fn quantize(self, values: &[f32; 32], block: &mut QuantBlock) {
        let magnitude = |value: &f32| value.to_bits() & !(1 << 31);
        let largest = values.iter().map(magnitude).fold(0, u32::max);
        let scale = match self {
            Self::Q8_0 => f32::from_bits(largest) / 127.0,
            // The value of the largest magnitude gets the code -8, because there is no code for +8.
            Self::Q4_0 => values.iter().find(|value| magnitude(value) == largest).map_or(0.0, |value| value / -8.0),
            Self::Q4K => unreachable!("its blocks are made before they are packed"),
        };
        let inverse = if scale == 0.0 { 0.0 } else { 1.0 / scale };
        block.scale = f16::from_f32(scale);
        let pairs = block.codes.iter_mut().zip(values.map(|value| value * inverse));
        match self {
            // This rounds half away from zero, with no call into the platform's math library.
            Self::Q8_0 => {
                pairs.for_each(|(code, steps)| *code = (steps + 0.5_f32.next_down().copysign(steps)) as i8 as u8 ^ 0x80)
            }
            _ => pairs.for_each(|(code, steps)| *code = ((steps + 8.5) as u8).min(15)),
        }
    }
}
