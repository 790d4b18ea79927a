//! The hash of a model's weights, for its fingerprint.

use xxhash_rust::xxh3::Xxh3;

use crate::tensor::{Encoding, StoredTensor};

/// Within a layer, tensors are hashed in this order. Users store fingerprints, so the order must never change.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum TensorRole {
    /// A norm inside a block.
    InnerNorm,
    Norm,
    Bias,
    Matrix,
}

/// Depends on the tensors' types and bytes, and not on how files divide them.
#[derive(Default)]
pub struct WeightDigest<'a> {
    hasher: Xxh3,
    pending: Vec<(TensorRole, u8, &'a [u8])>,
}

impl<'a> WeightDigest<'a> {
    pub fn add(&mut self, role: TensorRole, tensor: StoredTensor<'a>) {
        let kind = match tensor.encoding {
            Encoding::Float(dtype) => dtype as u8,
            Encoding::Blocks(quant) => 16 + quant as u8,
        };
        self.pending.push((role, kind, tensor.bytes()));
    }

    /// Adds the bytes of a matrix that is stored as codes and scales.
    pub fn add_codes(&mut self, bytes: &'a [u8]) {
        self.pending.push((TensorRole::Matrix, u8::MAX, bytes));
    }

    /// Hashes the tensors that were added since the last call: by role, and within a role as they were added.
    pub fn end_section(&mut self) {
        self.pending.sort_by_key(|&(role, ..)| role);
        for (_, kind, bytes) in self.pending.drain(..) {
            self.hasher.update(&[kind]);
            self.hasher.update(bytes);
        }
    }

    pub fn finish(mut self) -> u128 {
        self.end_section();
        self.hasher.digest128()
    }
}
