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
    pending: Vec<(TensorRole, StoredTensor<'a>)>,
}

impl<'a> WeightDigest<'a> {
    pub fn add(&mut self, role: TensorRole, tensor: StoredTensor<'a>) {
        self.pending.push((role, tensor));
    }

    /// Hashes the tensors that were added since the last call: by role, and within a role as they were added.
    pub fn end_section(&mut self) {
        self.pending.sort_by_key(|&(role, _)| role);
        for (_, tensor) in self.pending.drain(..) {
            self.hasher.update(&[match tensor.encoding {
                Encoding::Float(dtype) => dtype as u8,
                Encoding::Blocks(quant) => 16 + quant as u8,
            }]);
            self.hasher.update(tensor.bytes());
        }
    }

    pub fn finish(mut self) -> u128 {
        self.end_section();
        self.hasher.digest128()
    }
}
