//! Decodes GGUF's quantized types into one common form: unsigned codes, with a scale and an optional minimum for each
//! group.

use half::f16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quant {
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q4K,
    Q5K,
    Q6K,
    Q2K,
    Q3K,
    Iq4Nl,
    Iq4Xs,
    Mxfp4,
}

const IQ4_VALUES: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// The values of a 4-bit float, doubled so that they are integers.
const FP4_VALUES: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QuantShape {
    /// The number of bits that a code takes in memory. Q2_K and Q3_K use fewer in the file.
    pub bits: usize,
    /// The number of values that share a 16-bit scale.
    pub block: usize,
    /// The number of values that share an integer multiple of the block's scale.
    pub group: usize,
    /// A type without a minimum has codes that are centred on zero.
    pub has_min: bool,
    pub stored_bytes: usize,
    /// For a type with non-uniform steps, the lookup table from codes to integers.
    pub table: Option<&'static [i8; 16]>,
}

impl QuantShape {
    pub const fn groups(self) -> usize {
        self.block / self.group
    }

    /// Returns true if the weights' integers take a whole byte.
    pub const fn is_wide(self) -> bool {
        self.bits == 8 || self.table.is_some()
    }

    pub const fn centre(self) -> i32 {
        1 << (self.bits - 1)
    }
}

impl Quant {
    pub const ALL: [Self; 13] = [
        Self::Q8_0,
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q4K,
        Self::Q5K,
        Self::Q6K,
        Self::Q2K,
        Self::Q3K,
        Self::Iq4Nl,
        Self::Iq4Xs,
        Self::Mxfp4,
    ];

    pub const fn shape(self) -> QuantShape {
        let (bits, block, group, has_min, stored_bytes) = match self {
            Self::Q8_0 => (8, 32, 32, false, 34),
            Self::Q4_0 => (4, 32, 32, false, 18),
            Self::Q4_1 => (4, 32, 32, true, 20),
            Self::Q5_0 => (5, 32, 32, false, 22),
            Self::Q5_1 => (5, 32, 32, true, 24),
            Self::Q4K => (4, 256, 32, true, 144),
            Self::Q5K => (5, 256, 32, true, 176),
            Self::Q6K => (6, 256, 16, false, 210),
            Self::Q2K => (4, 256, 16, true, 84),
            Self::Q3K => (4, 256, 16, false, 110),
            Self::Iq4Nl => (4, 32, 32, false, 18),
            Self::Iq4Xs => (4, 256, 32, false, 136),
            Self::Mxfp4 => (4, 32, 32, false, 17),
        };
        let table = match self {
            Self::Iq4Nl | Self::Iq4Xs => Some(&IQ4_VALUES),
            Self::Mxfp4 => Some(&FP4_VALUES),
            _ => None,
        };
        QuantShape { bits, block, group, has_min, stored_bytes, table }
    }
}

/// One decoded block. With a minimum, a value is `scale * group_scale * code - min * group_min`. Without one, it is
/// `scale * group_scale * (code - centre)`. If the block has only one group, its group factors are one.
pub struct QuantBlock {
    pub scale: f16,
    pub min: f16,
    pub group_scales: [i8; 16],
    pub group_mins: [i8; 16],
    pub codes: [u8; 256],
}

impl Default for QuantBlock {
    fn default() -> Self {
        Self { scale: f16::ZERO, min: f16::ZERO, group_scales: [1; 16], group_mins: [1; 16], codes: [0; 256] }
    }
}

impl QuantBlock {
    /// Reads one stored block. Reuse a `QuantBlock` for one type only, since a type sets only the fields that it has.
    pub fn read(&mut self, quant: Quant, bytes: &[u8]) {
        let half_at = |at: usize| f16::from_le_bytes([bytes[at], bytes[at + 1]]);
        let shape = quant.shape();
        self.scale = match quant {
            Quant::Q6K | Quant::Q3K => half_at(bytes.len() - 2),
            Quant::Q2K => half_at(80),
            // A scale may underflow the f16, but then no value in the block is above 4e-7.
            Quant::Mxfp4 => f16::from_f32(libm::ldexpf(1.0, i32::from(bytes[0]) - 128)),
            _ => half_at(0),
        };
        match quant {
            Quant::Q8_0 => self.codes[..32].iter_mut().zip(&bytes[2..34]).for_each(|(code, byte)| *code = byte ^ 0x80),
            Quant::Q4_0 | Quant::Q4_1 | Quant::Q5_0 | Quant::Q5_1 => {
                // These types add their minimum where the others subtract it, so it is negated.
                self.min = if shape.has_min { -half_at(2) } else { f16::ZERO };
                let (header, nibbles) = bytes.split_at(bytes.len() - 16);
                split_nibbles(nibbles, &mut self.codes[..32]);
                if shape.bits == 5 {
                    for (codes, fifths) in self.codes.as_chunks_mut::<8>().0.iter_mut().zip(&header[header.len() - 4..])
                    {
                        codes.iter_mut().enumerate().for_each(|(bit, code)| *code |= (fifths >> bit & 1) << 4);
                    }
                }
            }
            Quant::Q4K | Quant::Q5K => {
                self.min = half_at(2);
                self.read_six_bit_factors(&bytes[4..16]);
                let (fifths, nibbles) = bytes[16..].split_at(bytes.len() - 16 - 128);
                for (nibbles, codes) in nibbles.chunks_exact(32).zip(self.codes.chunks_exact_mut(64)) {
                    split_nibbles(nibbles, codes);
                }
                for (bit, codes) in self.codes.chunks_exact_mut(32).enumerate() {
                    codes.iter_mut().zip(fifths).for_each(|(code, fifths)| *code |= (fifths >> bit & 1) << 4);
                }
            }
            Quant::Iq4Nl | Quant::Mxfp4 => split_nibbles(&bytes[bytes.len() - 16..], &mut self.codes[..32]),
            Quant::Iq4Xs => {
                for (group, (nibbles, codes)) in
                    bytes[8..].chunks_exact(16).zip(self.codes.chunks_exact_mut(32)).enumerate()
                {
                    let low = bytes[4 + group / 2] >> (4 * (group % 2)) & 15;
                    let high = bytes[2 + group / 4] >> (2 * (group % 4)) & 3;
                    self.group_scales[group] = (high << 4 | low) as i8 - 32;
                    split_nibbles(nibbles, codes);
                }
            }
            Quant::Q2K => {
                self.min = half_at(82);
                self.group_scales = std::array::from_fn(|group| (bytes[group] & 15) as i8);
                self.group_mins = std::array::from_fn(|group| (bytes[group] >> 4) as i8);
                self.codes = std::array::from_fn(|index| two_bits(&bytes[16..80], index));
            }
            Quant::Q3K => {
                self.group_scales = std::array::from_fn(|group| {
                    let low = bytes[96 + group % 8] >> (4 * (group / 8)) & 15;
                    let high = bytes[104 + group % 4] >> (2 * (group / 4)) & 3;
                    (high << 4 | low) as i8 - 32
                });
                // Q3_K's codes are centred on 4. We add 4 to centre them on 8, like other 4-bit codes.
                let third_bit = |index: usize| bytes[index % 32] >> (index / 32) & 1;
                self.codes = std::array::from_fn(|index| 4 + (third_bit(index) << 2 | two_bits(&bytes[32..96], index)));
            }
            Quant::Q6K => {
                self.group_scales = std::array::from_fn(|group| bytes[192 + group] as i8);
                for (half, codes) in self.codes.chunks_exact_mut(128).enumerate() {
                    split_nibbles(&bytes[64 * half..][..64], codes);
                    for (quarter, codes) in codes.chunks_exact_mut(32).enumerate() {
                        let tops = &bytes[128 + 32 * half..][..32];
                        codes.iter_mut().zip(tops).for_each(|(code, tops)| *code |= (tops >> (2 * quarter) & 3) << 4);
                    }
                }
            }
        }
    }

    /// Unpacks the 6-bit group factors. The first four scales and minimums have a byte each. The two spare bits of
    /// those bytes hold the high bits of the last four.
    fn read_six_bit_factors(&mut self, bytes: &[u8]) {
        for group in 0..4 {
            let scale = bytes[group];
            let min = bytes[4 + group];
            let nibbles = bytes[8 + group];
            self.group_scales[group] = (scale & 63) as i8;
            self.group_mins[group] = (min & 63) as i8;
            self.group_scales[4 + group] = (scale >> 6 << 4 | nibbles & 15) as i8;
            self.group_mins[4 + group] = (min >> 6 << 4 | nibbles >> 4) as i8;
        }
    }

    /// Writes the block's values to `out`, which may be shorter than the block.
    pub fn dequantize(&self, shape: QuantShape, out: &mut [f32]) {
        for (group, (out, codes)) in out.chunks_mut(shape.group).zip(self.codes.chunks(shape.group)).enumerate() {
            let scale = self.scale.to_f32() * f32::from(self.group_scales[group]);
            let min = self.min.to_f32() * f32::from(self.group_mins[group]);
            for (value, &code) in out.iter_mut().zip(codes) {
                let integer = match shape.table {
                    Some(table) => i32::from(table[usize::from(code)]),
                    None => i32::from(code) - shape.centre(),
                };
                let centred = integer as f32;
                *value = if shape.has_min { scale * f32::from(code) - min } else { scale * centred };
            }
        }
    }
}

/// Returns the 2-bit code at `index` from 64 packed bytes. Each half of the bytes holds four runs of 32 codes, with the
/// first run in the lowest bits.
fn two_bits(bytes: &[u8], index: usize) -> u8 {
    bytes[index / 128 * 32 + index % 32] >> (2 * (index % 128 / 32)) & 3
}

/// Writes the low nibbles of all `bytes` to `codes`, and then the high nibbles.
#[inline]
fn split_nibbles(bytes: &[u8], codes: &mut [u8]) {
    let (low, high) = codes.split_at_mut(bytes.len());
    for ((low, high), byte) in low.iter_mut().zip(high).zip(bytes) {
        *low = byte & 15;
        *high = byte >> 4;
    }
}
