//! The spellings and numbers that go into a `system_fingerprint`.
//!
//! Users store fingerprints, so everything that is hashed is written out here, and nothing is derived from a Rust name
//! or from a variant's position. A new setting may add to the hashed text only for the models that use it.

use serde_json::{Map, Value, json};
use xxhash_rust::xxh3::Xxh3;

use crate::tensor::{Activation, Dtype, Encoding, Pointwise, Quant, StoredTensor};

/// What a tensor is used for. It decides the tensor's place in the hash of its layer.
#[derive(Clone, Copy)]
pub enum TensorRole {
    /// A norm inside a block.
    InnerNorm,
    Norm,
    Bias,
    Matrix,
}

impl TensorRole {
    fn hash_order(self) -> u8 {
        match self {
            Self::InnerNorm => 0,
            Self::Norm => 1,
            Self::Bias => 2,
            Self::Matrix => 3,
        }
    }
}

/// This byte is hashed before a matrix that is stored as separate codes and scales.
const CODES_TAG: u8 = 255;

/// Returns the byte that is hashed before a tensor's data.
fn encoding_tag(encoding: Encoding) -> u8 {
    match encoding {
        Encoding::Float(Dtype::Bf16) => 0,
        Encoding::Float(Dtype::F16) => 1,
        Encoding::Float(Dtype::F32) => 2,
        Encoding::Blocks(Quant::Q8_0) => 16,
        Encoding::Blocks(Quant::Q4_0) => 17,
        Encoding::Blocks(Quant::Q4_1) => 18,
        Encoding::Blocks(Quant::Q5_0) => 19,
        Encoding::Blocks(Quant::Q5_1) => 20,
        Encoding::Blocks(Quant::Q4K) => 21,
        Encoding::Blocks(Quant::Q5K) => 22,
        Encoding::Blocks(Quant::Q6K) => 23,
        Encoding::Blocks(Quant::Q2K) => 24,
        Encoding::Blocks(Quant::Q3K) => 25,
        Encoding::Blocks(Quant::Iq4Nl) => 26,
        Encoding::Blocks(Quant::Iq4Xs) => 27,
        Encoding::Blocks(Quant::Mxfp4) => 28,
        Encoding::WeightOnly(_) => unreachable!("its codes and scales are hashed as they were stored"),
    }
}

pub(super) fn activation_name(activation: Activation) -> String {
    match activation {
        Activation::Silu => "Silu".to_owned(),
        Activation::Gelu => "Gelu".to_owned(),
        Activation::ClampedSilu { alpha, limit } => format!("ClampedSilu {{ alpha: {alpha:?}, limit: {limit:?} }}"),
    }
}

pub(super) fn function_name(function: Pointwise) -> String {
    match function {
        Pointwise::Scale(factor) => format!("Scale({factor:?})"),
        Pointwise::Sigmoid => "Sigmoid".to_owned(),
        Pointwise::Silu => "Silu".to_owned(),
        Pointwise::Gelu => "Gelu".to_owned(),
        Pointwise::ErfGelu => "ErfGelu".to_owned(),
        Pointwise::Clamp { low, high } => format!("Clamp({low:?}, {high:?})"),
        Pointwise::SoftCap(cap) => format!("SoftCap({cap:?})"),
    }
}

/// Returns the text that is hashed for a model's config. `settings` holds the features that the model has and Llama
/// lacks. It is omitted if it is empty.
pub(super) fn config_text(shared: Value, settings: Map<String, Value>) -> String {
    if settings.is_empty() { shared.to_string() } else { json!([shared, settings]).to_string() }
}

/// Hashes a model's weights. The hash depends on the tensors' types and bytes, and not on how they are sharded.
#[derive(Default)]
pub struct WeightDigest<'a> {
    hasher: Xxh3,
    pending: Vec<(TensorRole, u8, &'a [u8])>,
}

impl<'a> WeightDigest<'a> {
    pub fn add(&mut self, role: TensorRole, tensor: StoredTensor<'a>) {
        self.pending.push((role, encoding_tag(tensor.encoding), tensor.bytes()));
    }

    /// Adds the bytes of a matrix that is stored as codes and scales.
    pub fn add_codes(&mut self, bytes: &'a [u8]) {
        self.pending.push((TensorRole::Matrix, CODES_TAG, bytes));
    }

    /// Hashes the tensors that were added since the last call. They are sorted by role, and keep their order within a
    /// role.
    pub fn end_section(&mut self) {
        self.pending.sort_by_key(|&(role, ..)| role.hash_order());
        for (_, tag, bytes) in self.pending.drain(..) {
            self.hasher.update(&[tag]);
            self.hasher.update(bytes);
        }
    }

    pub fn finish(mut self) -> u128 {
        self.end_section();
        self.hasher.digest128()
    }
}
