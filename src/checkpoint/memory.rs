//! Tensors that a caller lends from its own memory, in place of a checkpoint's files.

use std::sync::Arc;

use super::entry::Entry;
use crate::tensor::{Dtype, Encoding};

/// One tensor of a weight update.
#[derive(Clone)]
pub struct MemoryTensor {
    /// The name that a checkpoint's file would give it.
    pub name: String,
    /// The type as safetensors spells it, such as `BF16`.
    pub dtype: String,
    /// The size of each dimension.
    pub shape: Vec<usize>,
    /// The values, little-endian and in row-major order.
    pub data: Arc<dyn AsRef<[u8]> + Send + Sync>,
}

impl MemoryTensor {
    pub(super) fn bytes(&self) -> &[u8] {
        (*self.data).as_ref()
    }

    /// Each tensor is a shard of its own.
    pub(super) fn entry(&self, shard: usize) -> Entry {
        let encoding = match self.dtype.as_str() {
            "BF16" => Ok(Encoding::Float(Dtype::Bf16)),
            "F16" => Ok(Encoding::Float(Dtype::F16)),
            "F32" => Ok(Encoding::Float(Dtype::F32)),
            other => Err(other.to_owned()),
        };
        Entry { shard, encoding, shape: self.shape.clone(), bytes: 0..self.bytes().len(), interleaved_head: None }
    }
}
