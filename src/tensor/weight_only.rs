//! The one form into which published weight-only formats, such as AWQ and GPTQ, are read.
//!
//! A row has its codes, low bits first. Each group's scale follows, then each group's zero point as a byte if the codes
//! are integers, and then an f32 by which all scales are divided if the codes are FP4. A weight is its code's value,
//! times the scale, minus any zero point times the scale. With scales of 16 bits, f32 holds an integer code's weight exactly.

use super::stored::Dtype;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    Uint4,
    Uint8,
    /// E2M1.
    Fp4,
    /// E4M3.
    Fp8,
}

impl Code {
    pub const fn bits(self) -> usize {
        match self {
            Self::Uint4 | Self::Fp4 => 4,
            Self::Uint8 | Self::Fp8 => 8,
        }
    }

    pub const fn has_zero_point(self) -> bool {
        matches!(self, Self::Uint4 | Self::Uint8)
    }

    fn value(self, code: u8) -> f32 {
        const FP4: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
        match self {
            Self::Uint4 | Self::Uint8 => code.into(),
            Self::Fp4 if code < 8 => FP4[usize::from(code)],
            Self::Fp4 => -FP4[usize::from(code - 8)],
            Self::Fp8 => fp8_value(code),
        }
    }
}

/// E4M3 has no infinity, and this one NaN of each sign.
pub fn is_fp8_nan(code: u8) -> bool {
    code & 0x7f == 0x7f
}

fn fp8_value(code: u8) -> f32 {
    // An f16 with these bits has the same sign and mantissa, and an exponent whose bias is larger by 8.
    half::f16::from_bits(u16::from(code & 0x80) << 8 | u16::from(code & 0x7f) << 7).to_f32() * 256.0
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScaleType {
    Float(Dtype),
    Fp8,
}

impl ScaleType {
    pub const fn bytes(self) -> usize {
        match self {
            Self::Float(dtype) => dtype.bytes(),
            Self::Fp8 => 1,
        }
    }

    pub fn widen(self, bytes: &[u8]) -> f32 {
        match self {
            Self::Float(dtype) => dtype.widen(bytes),
            Self::Fp8 => fp8_value(bytes[0]),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WeightOnly {
    pub code: Code,
    pub scale: ScaleType,
    /// This many consecutive inputs share a scale. A row's last group may be shorter.
    pub group: usize,
}

/// The parts of one row.
pub struct WeightOnlyRow<Bytes> {
    pub codes: Bytes,
    pub scales: Bytes,
    pub zero_points: Bytes,
    pub divisor: Bytes,
}

impl WeightOnlyRow<&[u8]> {
    pub fn divisor(&self) -> f32 {
        self.divisor.try_into().map_or(1.0, f32::from_le_bytes)
    }
}

impl WeightOnly {
    const fn part_bytes(self, columns: usize) -> [usize; 4] {
        let groups = columns.div_ceil(self.group);
        [
            (columns * self.code.bits()).div_ceil(8),
            groups * self.scale.bytes(),
            if self.code.has_zero_point() { groups } else { 0 },
            if matches!(self.code, Code::Fp4) { size_of::<f32>() } else { 0 },
        ]
    }

    pub const fn row_bytes(self, columns: usize) -> usize {
        let [codes, scales, zero_points, divisor] = self.part_bytes(columns);
        codes + scales + zero_points + divisor
    }

    pub fn split(self, columns: usize, mut row: &[u8]) -> WeightOnlyRow<&[u8]> {
        let take = |bytes: usize| row.split_off(..bytes).expect("the row is whole");
        let [codes, scales, zero_points, divisor] = self.part_bytes(columns).map(take);
        WeightOnlyRow { codes, scales, zero_points, divisor }
    }

    pub fn split_mut(self, columns: usize, mut row: &mut [u8]) -> WeightOnlyRow<&mut [u8]> {
        let take = |bytes: usize| row.split_off_mut(..bytes).expect("the row is whole");
        let [codes, scales, zero_points, divisor] = self.part_bytes(columns).map(take);
        WeightOnlyRow { codes, scales, zero_points, divisor }
    }

    pub fn dequantize(self, row: &[u8], out: &mut [f32]) {
        let row = self.split(out.len(), row);
        let bits = self.code.bits();
        for (group, weights) in out.chunks_mut(self.group).enumerate() {
            let scale = self.scale.widen(&row.scales[group * self.scale.bytes()..]) / row.divisor();
            let zero_point = row.zero_points.get(group).copied().map_or(0.0, f32::from);
            for (weight, column) in weights.iter_mut().zip(group * self.group..) {
                let code = row.codes[column * bits / 8] >> (column * bits % 8) & (u8::MAX >> (8 - bits));
                *weight = self.code.value(code).mul_add(scale, -zero_point * scale);
            }
        }
    }
}
