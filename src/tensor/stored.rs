//! Weights as a checkpoint stores them.

use std::ops::Range;

use super::quant::{Quant, QuantBlock};
use super::weight_only::WeightOnly;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dtype {
    Bf16,
    F16,
    F32,
}

impl Dtype {
    pub const fn bytes(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }

    /// Returns the little-endian value at the start of `bytes` as an f32.
    #[inline]
    pub fn widen(self, bytes: &[u8]) -> f32 {
        match self {
            Self::Bf16 => f32::from_le_bytes([0, 0, bytes[0], bytes[1]]),
            Self::F16 => half::f16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
            Self::F32 => f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Float(Dtype),
    Blocks(Quant),
    WeightOnly(WeightOnly),
}

impl Encoding {
    /// Returns the number of values in the encoding's smallest unit, and that unit's size in bytes.
    pub const fn unit(self) -> (usize, usize) {
        match self {
            Self::Float(dtype) => (1, dtype.bytes()),
            Self::Blocks(quant) => (quant.shape().block, quant.shape().stored_bytes),
            Self::WeightOnly(_) => panic!("its smallest unit is a row"),
        }
    }

    /// Returns the size of a row of this many values.
    pub const fn bytes_for(self, values: usize) -> usize {
        match self {
            Self::WeightOnly(format) => format.row_bytes(values),
            _ => values.div_ceil(self.unit().0) * self.unit().1,
        }
    }
}

/// A row-major matrix; a vector has one value in each row.
#[derive(Clone, Copy)]
pub struct StoredTensor<'a> {
    pub encoding: Encoding,
    pub rows: usize,
    pub columns: usize,
    /// See [`Quantization::is_sensitive`](super::Quantization::is_sensitive).
    pub is_sensitive: bool,
    /// If this is set, exact arithmetic multiplies MXFP4 weights by unrounded activations, as transformers does, and fast
    /// arithmetic does the same with an [`Encoding::WeightOnly`].
    pub is_weight_only: bool,
    /// If this is set, it has the input that each stored column belongs to.
    pub input_order: Option<&'a [u32]>,
    bytes: &'a [u8],
    /// If this is set, each head has this many rows, and its two halves are stored interleaved.
    interleaved_head: Option<usize>,
}

impl<'a> StoredTensor<'a> {
    pub fn new(encoding: Encoding, rows: usize, columns: usize, bytes: &'a [u8]) -> Self {
        assert!(!matches!(encoding, Encoding::Blocks(quant) if !columns.is_multiple_of(quant.shape().block)));
        assert!(bytes.len() == rows * encoding.bytes_for(columns));
        Self {
            encoding,
            rows,
            columns,
            is_sensitive: false,
            is_weight_only: false,
            input_order: None,
            bytes,
            interleaved_head: None,
        }
    }

    /// Returns a view that undoes the interleaving of query or key rows, for weights that were stored for a RoPE that
    /// rotates adjacent pairs.
    pub fn deinterleaved(self, head_rows: usize) -> Self {
        assert!(head_rows.is_multiple_of(2) && self.rows.is_multiple_of(head_rows));
        Self { interleaved_head: Some(head_rows), ..self }
    }

    /// Returns a range of the rows. If the rows are interleaved, the range must cover whole heads.
    pub fn slice(self, rows: Range<usize>) -> Self {
        assert!([rows.start, rows.end].iter().all(|row| row.is_multiple_of(self.interleaved_head.unwrap_or(1))));
        let size = self.encoding.bytes_for(self.columns);
        Self { rows: rows.len(), bytes: &self.bytes[rows.start * size..rows.end * size], ..self }
    }

    /// Splits the rows into `count` equal parts, and returns the part at `index`.
    pub fn part(self, index: usize, count: usize) -> Self {
        self.slice(index * self.rows / count..(index + 1) * self.rows / count)
    }

    /// Returns true if the rows of both can be packed together as they are stored.
    pub fn is_stored_like(&self, other: &Self) -> bool {
        self.encoding == other.encoding && self.input_order == other.input_order
    }

    /// Returns the bytes in the order in which they are stored.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    pub fn row_bytes(&self, row: usize) -> &'a [u8] {
        let stored_row = match self.interleaved_head {
            Some(head) => row / head * head + row % (head / 2) * 2 + row % head / (head / 2),
            None => row,
        };
        let size = self.encoding.bytes_for(self.columns);
        &self.bytes[stored_row * size..][..size]
    }

    /// Decodes one row into the first `columns` values of `out`.
    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        let bytes = self.row_bytes(row);
        let out = &mut out[..self.columns];
        match self.encoding {
            // Each type has its own loop, so that each is vectorized.
            Encoding::Float(Dtype::Bf16) => widen::<2>(bytes, out, |bytes| Dtype::Bf16.widen(bytes)),
            Encoding::Float(Dtype::F16) => widen::<2>(bytes, out, |bytes| Dtype::F16.widen(bytes)),
            Encoding::Float(Dtype::F32) => widen::<4>(bytes, out, |bytes| Dtype::F32.widen(bytes)),
            Encoding::WeightOnly(format) => {
                format.dequantize(bytes, out);
                if let Some(order) = self.input_order {
                    order.iter().zip(out.to_vec()).for_each(|(&input, weight)| out[input as usize] = weight);
                }
            }
            Encoding::Blocks(quant) => {
                let shape = quant.shape();
                let mut block = QuantBlock::default();
                for (bytes, out) in bytes.chunks_exact(shape.stored_bytes).zip(out.chunks_exact_mut(shape.block)) {
                    block.read(quant, bytes);
                    block.dequantize(shape, out);
                }
            }
        }
    }

    /// Returns a copy in which each of these `columns` is a row. The tensor must not be quantized.
    pub fn columns_as_rows(&self, columns: impl Iterator<Item = usize>) -> HeldTensor<'static> {
        let (1, size) = self.encoding.unit() else { panic!("quantized blocks can't be transposed") };
        let rows = Vec::from_iter((0..self.rows).map(|row| self.row_bytes(row)));
        let mut bytes = Vec::new();
        for column in columns {
            rows.iter().for_each(|row| bytes.extend_from_slice(&row[column * size..][..size]));
        }
        HeldTensor::Rewritten { encoding: self.encoding, columns: self.rows, bytes }
    }

    pub fn values(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * self.columns];
        for (row, out) in values.chunks_exact_mut(self.columns).enumerate() {
            self.read_row(row, out);
        }
        values
    }
}

/// A matrix that is either borrowed from the checkpoint or owned, because it had to be converted first.
pub enum HeldTensor<'a> {
    Stored(StoredTensor<'a>),
    /// Converted MXFP4 is always weight-only. MXFP4 from a GGUF file is not, but it is always `Stored`.
    Rewritten {
        encoding: Encoding,
        columns: usize,
        bytes: Vec<u8>,
    },
    WeightOnly(WeightOnlyMatrix),
}

pub struct WeightOnlyMatrix {
    pub format: WeightOnly,
    pub columns: usize,
    pub bytes: Vec<u8>,
    /// See [`StoredTensor::input_order`].
    pub input_order: Option<Vec<u32>>,
    /// Fast arithmetic then rounds the weights to 16-bit integers, like floats.
    pub is_rounded_when_fast: bool,
}

impl HeldTensor<'_> {
    pub fn view(&self) -> StoredTensor<'_> {
        match *self {
            Self::Stored(tensor) => tensor,
            Self::WeightOnly(WeightOnlyMatrix {
                format,
                columns,
                ref bytes,
                ref input_order,
                is_rounded_when_fast,
            }) => {
                let rows = bytes.len() / format.row_bytes(columns);
                let tensor = StoredTensor::new(Encoding::WeightOnly(format), rows, columns, bytes);
                StoredTensor { is_weight_only: !is_rounded_when_fast, input_order: input_order.as_deref(), ..tensor }
            }
            Self::Rewritten { encoding, columns, ref bytes } => {
                let tensor = StoredTensor::new(encoding, bytes.len() / encoding.bytes_for(columns), columns, bytes);
                StoredTensor { is_weight_only: encoding == Encoding::Blocks(Quant::Mxfp4), ..tensor }
            }
        }
    }
}

fn widen<const SIZE: usize>(bytes: &[u8], out: &mut [f32], one: impl Fn(&[u8]) -> f32) {
    out.iter_mut().zip(bytes.as_chunks::<SIZE>().0).for_each(|(value, bytes)| *value = one(bytes));
}
