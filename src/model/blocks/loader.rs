//! Brings a block's tensors from a checkpoint to a back end.

use super::projection::ProductLayout;
use crate::backend::{Backend, BackendError};
use crate::checkpoint::{LoadError, Weights};
use crate::model::fingerprint::{TensorRole, WeightDigest};
use crate::model::quantized::{Module, QuantizedFormat};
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
    quantized: Option<&'a QuantizedFormat>,
}

impl<'a, B: Backend> Loader<'a, B> {
    pub fn new(
        backend: &'a mut B,
        weights: &'a Weights,
        hidden: usize,
        quantization: Option<Quantization>,
        quantized: Option<&'a QuantizedFormat>,
    ) -> Self {
        let digest = WeightDigest::default();
        let products = Vec::new();
        Self { backend, weights, hidden, quantization, digest, kv_layers: 0, recurrent_layers: 0, products, quantized }
    }

    /// Reads a tensor. Every tensor is read through this type, so the digest covers them all.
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
        let tensors = &mut Module { name: module, outputs, inputs, weights: self.weights, digest: &mut self.digest };
        match self.quantized.map_or(Ok(None), |format| format.matrix(tensors))? {
            Some(matrix) => Ok(HeldTensor::WeightOnly(matrix)),
            None => {
                self.tensor(TensorRole::Matrix, &format!("{module}.weight"), &[outputs, inputs]).map(HeldTensor::Stored)
            }
        }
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

    /// Loads an LM head of its own, which may be stored quantized like any linear module.
    pub fn head(&mut self, name: &str, rows: usize) -> Result<B::Matrix, LoadError> {
        let matrix = self.matrix(name.trim_end_matches(".weight"), rows, self.hidden)?;
        Ok(self.backend.load_matrix(&[matrix.view()], table_quantization(self.quantization))?)
    }

    /// Loads an embedding.
    pub fn table(&mut self, name: &str, rows: usize, width: usize) -> Result<B::Matrix, LoadError> {
        let tensor = self.tensor(TensorRole::Matrix, name, &[rows, width])?;
        Ok(self.backend.load_matrix(&[tensor], table_quantization(self.quantization))?)
    }
}
