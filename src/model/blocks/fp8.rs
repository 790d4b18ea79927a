//! Reads matrices that are stored as 8-bit floats (E4M3), with a scale for each block of rows and columns.

use crate::tensor::{Dtype, Encoding, HeldTensor};

/// Decodes an E4M3 value. The type has no infinity, and one NaN of each sign.
fn value(code: u8) -> f32 {
    // An f16 with these bits has the same sign and mantissa, and an exponent whose bias is larger by 8.
    let narrow = half::f16::from_bits(u16::from(code & 0x80) << 8 | u16::from(code & 0x7f) << 7);
    if code & 0x7f == 0x7f { f32::NAN } else { narrow.to_f32() * 256.0 }
}

/// Returns each code times its block's scale, as f32, since no narrower type holds those products.
pub fn widen(
    codes: &[u8],
    columns: usize,
    scales: &[f32],
    [block_rows, block_columns]: [usize; 2],
) -> HeldTensor<'static> {
    let values: [f32; 256] = std::array::from_fn(|code| value(code as u8));
    let mut bytes = Vec::with_capacity(codes.len() * size_of::<f32>());
    for (row, codes) in codes.chunks_exact(columns).enumerate() {
        let scales = &scales[row / block_rows * columns.div_ceil(block_columns)..];
        for (codes, scale) in codes.chunks(block_columns).zip(scales) {
            bytes.extend(codes.iter().flat_map(|&code| (values[usize::from(code)] * scale).to_le_bytes()));
        }
    }
    HeldTensor::Rewritten { encoding: Encoding::Float(Dtype::F32), columns, bytes }
}
