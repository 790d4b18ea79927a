//! Root-mean-square normalization.

use std::ops::Range;

use super::loader::Loader;
use crate::backend::Backend;
use crate::checkpoint::LoadError;
use crate::model::fingerprint::TensorRole;

pub struct NormSpec {
    /// The module's name in transformers, without `.weight`.
    pub module: String,
    pub epsilon: f32,
    /// If this is true, the norm scales by `1 + weight`. GGUF files store that sum directly.
    pub adds_one: bool,
}

impl NormSpec {
    /// Returns the same kind of norm for another module.
    pub fn named(&self, module: impl Into<String>) -> Self {
        Self { module: module.into(), ..*self }
    }

    /// Loads the norm at the width of the residual stream.
    pub fn load<B: Backend>(&self, loader: &mut Loader<B>) -> Result<Norm<B>, LoadError> {
        self.load_over(loader, loader.hidden)
    }

    pub fn load_over<B: Backend>(&self, loader: &mut Loader<B>, width: usize) -> Result<Norm<B>, LoadError> {
        Ok(Norm { weight: self.load_weight(loader, TensorRole::Norm, width)?, epsilon: self.epsilon })
    }

    pub(super) fn load_weight<B: Backend>(
        &self,
        loader: &mut Loader<B>,
        role: TensorRole,
        width: usize,
    ) -> Result<B::Vector, LoadError> {
        let mut weight = loader.tensor(role, &format!("{}.weight", self.module), &[width])?.values();
        if self.adds_one && !loader.weights.is_gguf() {
            weight.iter_mut().for_each(|value| *value += 1.0);
        }
        Ok(loader.backend.load_vector(weight)?)
    }
}

pub struct Norm<B: Backend> {
    pub(super) weight: B::Vector,
    pub(super) epsilon: f32,
}

impl<B: Backend> Norm<B> {
    pub fn forward(&self, backend: &mut B, input: &B::Rows, output: &mut B::Rows) {
        backend.rms_norm(input, &self.weight, self.epsilon, output);
    }

    pub fn in_place(&self, backend: &mut B, rows: &mut B::Rows, columns: Range<usize>) {
        backend.rms_norm_columns(rows, columns, &self.weight, self.epsilon);
    }
}
