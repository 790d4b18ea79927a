//! Root-mean-square normalization.

use super::loader::Loader;
use crate::backend::Backend;
use crate::checkpoint::LoadError;
use crate::model::digest::TensorRole;

pub struct NormSpec {
    /// The module's name in transformers, without `.weight`.
    pub module: String,
    pub epsilon: f32,
    /// The norm scales by one plus its weight. GGUF files have that sum.
    pub adds_one: bool,
}

impl NormSpec {
    /// Loads it as a norm over the residual stream.
    pub fn load<B: Backend>(&self, loader: &mut Loader<B>) -> Result<Norm<B>, LoadError> {
        Ok(Norm { weight: self.load_weight(loader, TensorRole::Norm, loader.hidden)?, epsilon: self.epsilon })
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
}
