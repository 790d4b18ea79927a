//! Brings a block's tensors from a checkpoint to a back end.

use super::kv_groups::KvGroups;
use crate::backend::{Backend, BackendError};
use crate::checkpoint::{LoadError, Weights};
use crate::model::digest::{TensorRole, WeightDigest};
use crate::tensor::{Quantization, StoredTensor};

impl From<BackendError> for LoadError {
    fn from(error: BackendError) -> Self {
        Self::new(error)
    }
}

pub struct Loader<'a, B> {
    pub backend: &'a mut B,
    /// The width of the residual stream.
    pub hidden: usize,
    pub quantization: Option<Quantization>,
    pub kv_groups: KvGroups,
    pub digest: WeightDigest<'a>,
    weights: &'a Weights<'a>,
}

impl<'a, B: Backend> Loader<'a, B> {
    pub fn new(backend: &'a mut B, weights: &'a Weights, hidden: usize, quantization: Option<Quantization>) -> Self {
        Self { backend, weights, hidden, quantization, kv_groups: KvGroups::default(), digest: WeightDigest::default() }
    }

    /// Every tensor is read through here, so none is missing from the digest.
    pub fn tensor(&mut self, role: TensorRole, name: &str, shape: &[usize]) -> Result<StoredTensor<'a>, LoadError> {
        self.weights.tensor(name, shape).inspect(|&tensor| self.digest.add(role, tensor))
    }

    /// Reads the `weight` of a linear module.
    pub fn matrix(&mut self, module: &str, outputs: usize, inputs: usize) -> Result<StoredTensor<'a>, LoadError> {
        self.tensor(TensorRole::Matrix, &format!("{module}.weight"), &[outputs, inputs])
    }
}
