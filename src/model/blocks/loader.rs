//! Brings a block's tensors from a checkpoint to a back end.

use super::fp8;
use super::projection::ProductLayout;
use crate::backend::{Backend, BackendError};
use crate::checkpoint::{FP8, LoadError, Weights};
use crate::model::fingerprint::{TensorRole, WeightDigest};
use crate::tensor::{HeldTensor, Quantization, StoredTensor};

impl From<BackendError> for LoadError {
    fn from(error: BackendError) -> Self {
        Self::new(error)
    }
}

/// Returns the quantization of the embedding and the LM head. They keep 8 bits, because their error goes straight into
/// every logit.
pub fn table_quantization(quantization: Option<Quantization>) -> Option<Quantization> {
    quantization.and(Some(Quantization::Q8_0))
}

pub struct Loader<'a, B> {
    pub backend: &'a mut B,
    pub weights: &'a Weights<'a>,
    /// The width of the residual stream.
    pub hidden: usize,
    pub quantization: Option<Quantization>,
    pub digest: WeightDigest<'a>,
    /// The number of layers loaded so far that store keys and values in the cache.
    pub kv_layers: usize,
    /// The number of layers loaded so far that store a recurrent state in the cache.
    pub recurrent_layers: usize,
    pub products: Vec<ProductLayout>,
    fp8_block: Option<[usize; 2]>,
}

impl<'a, B: Backend> Loader<'a, B> {
    pub fn new(
        backend: &'a mut B,
        weights: &'a Weights,
        hidden: usize,
        quantization: Option<Quantization>,
        fp8_block: Option<[usize; 2]>,
    ) -> Self {
        let digest = WeightDigest::default();
        let products = Vec::new();
        Self { backend, weights, hidden, quantization, digest, kv_layers: 0, recurrent_layers: 0, products, fp8_block }
    }

    /// Reads a tensor. Every tensor is read through this method or [`Self::codes`], so the digest covers them all.
    pub fn tensor(&mut self, role: TensorRole, name: &str, shape: &[usize]) -> Result<StoredTensor<'a>, LoadError> {
        let mut tensor = self.weights.tensor(name, shape)?;
        tensor.is_sensitive = Quantization::is_sensitive(name);
        self.digest.add(role, tensor);
        Ok(tensor)
    }

    pub fn codes(&mut self, name: &str, kind: &str, shape: &[usize]) -> Result<&'a [u8], LoadError> {
        self.weights.codes(name, kind, shape).inspect(|bytes| self.digest.add_codes(bytes))
    }

    pub fn values(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>, LoadError> {
        Ok(self.tensor(TensorRole::Bias, name, shape)?.values())
    }

    pub fn vector(&mut self, name: &str, length: usize) -> Result<B::Vector, LoadError> {
        let values = self.values(name, &[length])?;
        Ok(self.backend.load_vector(values)?)
    }

    /// Reads the `weight` of a linear module.
    pub fn matrix(&mut self, module: &str, outputs: usize, inputs: usize) -> Result<HeldTensor<'a>, LoadError> {
        let name = format!("{module}.weight");
        let Some(block) = self.fp8_block.filter(|_| self.weights.is_fp8(&name)) else {
            return self.tensor(TensorRole::Matrix, &name, &[outputs, inputs]).map(HeldTensor::Stored);
        };
        let scales =
            self.values(&format!("{name}_scale_inv"), &[outputs.div_ceil(block[0]), inputs.div_ceil(block[1])])?;
        Ok(fp8::widen(self.codes(&name, FP8, &[outputs, inputs])?, inputs, &scales, block))
    }

    /// Reads a `weight` that is stored with a row for each input.
    pub fn transposed_matrix(
        &mut self,
        module: &str,
        outputs: usize,
        inputs: usize,
    ) -> Result<HeldTensor<'a>, LoadError> {
        let stored = self.tensor(TensorRole::Matrix, &format!("{module}.weight"), &[inputs, outputs])?;
        Ok(stored.columns_as_rows(0..outputs))
    }

    /// Loads an embedding or a head.
    pub fn table(&mut self, name: &str, rows: usize, width: usize) -> Result<B::Matrix, LoadError> {
        let tensor = self.tensor(TensorRole::Matrix, name, &[rows, width])?;
        Ok(self.backend.load_matrix(&[tensor], table_quantization(self.quantization))?)
    }
}
