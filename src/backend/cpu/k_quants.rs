//! Quantizes weights to Q4_K at load. Its scales and minimums come from a search, which is candle's.

use std::io;

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{Device, Tensor};
use parking_lot::Mutex;

use super::kernels::Pool;
use crate::tensor::{Encoding, HeldTensor, Quant, StoredTensor};

const ENCODING: Encoding = Encoding::Blocks(Quant::Q4K);

/// Rows are padded with zeros to whole blocks.
pub fn to_q4_k(pool: &mut Pool, tensor: StoredTensor) -> io::Result<HeldTensor<'static>> {
    let (columns, row_bytes) = (tensor.columns.next_multiple_of(ENCODING.unit().0), ENCODING.bytes_for(tensor.columns));
    let (mut bytes, failure) = (vec![0; tensor.rows * row_bytes], Mutex::new(None));
    pool.for_chunks(&mut bytes, row_bytes, |row, bytes| {
        let mut values = vec![0.0; columns];
        tensor.read_row(row, &mut values);
        if !values.iter().all(|value| value.is_finite()) {
            // Every scale is then NaN, as a NaN weight's block is in the other types.
            return bytes.fill(u8::MAX);
        }
        let blocks =
            Tensor::from_vec(values, columns, &Device::Cpu).and_then(|row| QTensor::quantize(&row, GgmlDType::Q4K));
        if let Err(error) = blocks.and_then(|blocks| blocks.data().map(|data| bytes.copy_from_slice(&data))) {
            *failure.lock() = Some(io::Error::other(error));
        }
    });
    failure.into_inner().map_or(Ok(HeldTensor::Rewritten { encoding: ENCODING, columns, bytes }), Err)
}
