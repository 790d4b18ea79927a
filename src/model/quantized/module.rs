//! The stored tensors of one linear module.

use crate::checkpoint::{FP8, LoadError, Weights};
use crate::model::fingerprint::{TensorRole, WeightDigest};
use crate::tensor::{Encoding, ScaleType, WeightOnly, WeightOnlyMatrix, WeightOnlyRow, is_fp8_nan};

pub struct Module<'a, 'w> {
    pub name: &'a str,
    pub outputs: usize,
    pub inputs: usize,
    pub weights: &'w Weights<'w>,
    /// Every tensor that is read goes into this.
    pub digest: &'a mut WeightDigest<'w>,
}

/// A matrix of 32-bit words, each of which has several fields, low bits first.
#[derive(Clone, Copy)]
pub(super) struct Words<'w> {
    words: &'w [[u8; 4]],
    columns: usize,
}

impl Words<'_> {
    pub fn at(self, row: usize, column: usize) -> u32 {
        u32::from_le_bytes(self.words[row * self.columns + column])
    }
}

pub(super) fn field(word: u32, index: usize, bits: usize) -> u8 {
    (word >> (index * bits) & ((1 << bits) - 1)) as u8
}

/// Packs codes of `bits` into zeroed bytes, low bits first.
pub(super) fn pack(codes: impl Iterator<Item = u8>, bits: usize, out: &mut [u8]) {
    for (index, code) in codes.enumerate() {
        out[index * bits / 8] |= code << (index * bits % 8);
    }
}

#[derive(Clone, Copy)]
pub(super) struct Scales<'w> {
    pub kind: ScaleType,
    bytes: &'w [u8],
}

impl Scales<'_> {
    /// Writes a row's scales. `index_of` gives each group's place among the stored ones.
    pub fn copy(self, index_of: impl Fn(usize) -> usize, out: &mut [u8]) {
        let size = self.kind.bytes();
        for (group, scale) in out.chunks_exact_mut(size).enumerate() {
            scale.copy_from_slice(&self.bytes[index_of(group) * size..][..size]);
        }
    }

    pub fn first(self) -> f32 {
        self.kind.widen(self.bytes)
    }
}

impl<'w> Module<'_, 'w> {
    fn name_of(&self, tensor: &str) -> String {
        format!("{}.{tensor}", self.name)
    }

    pub(super) fn has(&self, tensor: &str) -> bool {
        self.weights.has(&self.name_of(tensor))
    }

    pub(super) fn is_fp8(&self, tensor: &str) -> bool {
        self.weights.is_fp8(&self.name_of(tensor))
    }

    pub(super) fn shape(&self, tensor: &str) -> Option<&'w [usize]> {
        self.weights.shape(&self.name_of(tensor))
    }

    pub(super) fn skip(&self, tensor: &str) {
        self.weights.skip(&self.name_of(tensor));
    }

    pub(super) fn error(&self, tensor: &str, cause: &str) -> LoadError {
        self.weights.error(&self.name_of(tensor), cause.to_owned())
    }

    /// Reads a tensor whose type in safetensors is `kind`.
    pub(super) fn codes(&mut self, tensor: &str, kind: &str, shape: &[usize]) -> Result<&'w [u8], LoadError> {
        let bytes = self.weights.codes(&self.name_of(tensor), kind, shape)?;
        if kind == FP8 && bytes.iter().fold(false, |has_nan, &code| has_nan | is_fp8_nan(code)) {
            return Err(self.error(tensor, "it has a value that is not a number"));
        }
        self.digest.add_codes(bytes);
        Ok(bytes)
    }

    pub(super) fn words(&mut self, tensor: &str, shape: &[usize]) -> Result<Words<'w>, LoadError> {
        Ok(Words { words: self.codes(tensor, "I32", shape)?.as_chunks().0, columns: shape[shape.len() - 1] })
    }

    /// Reads scales of any float type. A single scale may be stored with any number of dimensions.
    pub(super) fn scales(&mut self, tensor: &str, shape: &[usize]) -> Result<Scales<'w>, LoadError> {
        let is_single = |shape: &[usize]| shape.iter().all(|&size| size == 1);
        let shape = self.shape(tensor).filter(|stored| is_single(stored) && is_single(shape)).unwrap_or(shape);
        if self.is_fp8(tensor) {
            return Ok(Scales { kind: ScaleType::Fp8, bytes: self.codes(tensor, FP8, shape)? });
        }
        let stored = self.weights.tensor(&self.name_of(tensor), shape)?;
        let Encoding::Float(dtype) = stored.encoding else { unreachable!("only GGUF has other encodings") };
        self.digest.add(TensorRole::Bias, stored);
        Ok(Scales { kind: ScaleType::Float(dtype), bytes: stored.bytes() })
    }

    /// Builds the matrix. `fill` gets each output's index and its zeroed row.
    pub(super) fn build(&self, format: WeightOnly, fill: impl Fn(usize, WeightOnlyRow<&mut [u8]>)) -> WeightOnlyMatrix {
        let row_bytes = format.row_bytes(self.inputs);
        let mut bytes = vec![0; self.outputs * row_bytes];
        for (output, row) in bytes.chunks_exact_mut(row_bytes).enumerate() {
            fill(output, format.split_mut(self.inputs, row));
        }
        WeightOnlyMatrix { format, columns: self.inputs, bytes, input_order: None, is_rounded_when_fast: false }
    }
}
