//! Quantizes weights for `--quantization q4_k`. It uses candle's search for each block's scales and minimums.

use std::io;

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{Device, Tensor};
use parking_lot::Mutex;

use super::kernels::Pool;
use crate::tensor::{Encoding, HeldTensor, Quant, Quantization, StoredTensor};

/// Quantizes `tensor`, padding each row with zeros to a whole number of blocks.
pub fn to_q4_k(pool: &mut Pool, tensor: StoredTensor) -> io::Result<HeldTensor<'static>> {
    let quant = Quantization::Q4K.quant(tensor.columns, tensor.is_sensitive);
    let dtype = match quant {
        Quant::Q4K => GgmlDType::Q4K,
        Quant::Q6K => GgmlDType::Q6K,
        Quant::Q5_0 => GgmlDType::Q5_0,
        _ => GgmlDType::Q8_0,
    };
    let encoding = Encoding::Blocks(quant);
    let columns = tensor.columns.next_multiple_of(encoding.unit().0);
    let row_bytes = encoding.bytes_for(tensor.columns);
    let mut bytes = vec![0; tensor.rows * row_bytes];
    let failure = Mutex::new(None);
    pool.for_chunks(&mut bytes, row_bytes, |row, bytes| {
        let mut values = vec![0.0; columns];
        tensor.read_row(row, &mut values);
        if !values.iter().all(|value| value.is_finite()) {
            // These bytes make every scale NaN. The other quantized types also turn a NaN weight's block into NaN.
            return bytes.fill(u8::MAX);
        }
        let blocks = Tensor::from_vec(values, columns, &Device::Cpu).and_then(|row| QTensor::quantize(&row, dtype));
        if let Err(error) = blocks.and_then(|blocks| blocks.data().map(|data| bytes.copy_from_slice(&data))) {
            *failure.lock() = Some(io::Error::other(error));
        }
    });
    match failure.into_inner() {
        Some(error) => Err(error),
        None => Ok(HeldTensor::Rewritten { encoding, columns, bytes }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::Dtype;

    #[test]
    fn each_kind_of_matrix_gets_its_type_and_its_precision() {
        let values = Vec::from_iter((0..1024).map(|index| libm::sinf(index as f32 * 0.7)));
        let cases = [
            (512, false, Quant::Q4K, 0.1),
            (50, false, Quant::Q5_0, 0.1),
            (512, true, Quant::Q6K, 0.035),
            (50, true, Quant::Q8_0, 0.005),
        ];
        for (columns, is_sensitive, quant, bound) in cases {
            let mut stored = StoredTensor::new(
                Encoding::Float(Dtype::F32),
                2,
                columns,
                bytemuck::cast_slice(&values[..2 * columns]),
            );
            stored.is_sensitive = is_sensitive;
            let blocks = to_q4_k(&mut Pool::new(2).unwrap(), stored).unwrap();
            let read = blocks.view();
            let mut second_row = vec![0.0; 512];
            read.read_row(1, &mut second_row);
            let errors = second_row.iter().zip(&values[columns..2 * columns]).map(|(read, value)| (read - value).abs());
            let worst = errors.fold(0.0, f32::max);
            assert!(read.encoding == Encoding::Blocks(quant) && worst > 0.0 && worst < bound, "{quant:?}: {worst}");
        }
    }
}
