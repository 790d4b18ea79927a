//! RMSNorm and LayerNorm.

use std::ops::Range;

use super::loader::Loader;
use crate::backend::Backend;
use crate::checkpoint::LoadError;
use crate::model::fingerprint::TensorRole;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum NormKind {
    #[default]
    Rms,
    /// An RMSNorm that scales by `1 + weight`. GGUF files store that sum directly.
    RmsPlusOne,
    /// LayerNorm, which also subtracts a row's mean and adds a bias.
    Layer,
}

pub struct NormSpec {
    /// The module's name in transformers, without `.weight`.
    pub module: String,
    pub epsilon: f32,
    pub kind: NormKind,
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
        let mut norm = Norm::rms(self.load_weight(loader, TensorRole::Norm, width)?, self.epsilon);
        if self.kind == NormKind::Layer {
            norm.bias = Some(loader.vector(&format!("{}.bias", self.module), width)?);
        }
        Ok(norm)
    }

    pub(super) fn load_weight<B: Backend>(
        &self,
        loader: &mut Loader<B>,
        role: TensorRole,
        width: usize,
    ) -> Result<B::Vector, LoadError> {
        let mut weight = loader.tensor(role, &format!("{}.weight", self.module), &[width])?.values();
        if self.kind == NormKind::RmsPlusOne && !loader.weights.is_gguf() {
            weight.iter_mut().for_each(|value| *value += 1.0);
        }
        Ok(loader.backend.load_vector(weight)?)
    }
}

pub struct Norm<B: Backend> {
    pub(super) weight: B::Vector,
    /// Only a LayerNorm has this.
    bias: Option<B::Vector>,
    pub(super) epsilon: f32,
}

impl<B: Backend> Norm<B> {
    pub fn rms(weight: B::Vector, epsilon: f32) -> Self {
        Self { weight, bias: None, epsilon }
    }

    pub fn forward(&self, backend: &mut B, input: &B::Rows, output: &mut B::Rows) {
        match &self.bias {
            None => backend.rms_norm(input, &self.weight, self.epsilon, output),
            Some(bias) => backend.layer_norm(input, &self.weight, bias, self.epsilon, output),
        }
    }

    /// The norm must be an RMSNorm.
    pub fn in_place(&self, backend: &mut B, rows: &mut B::Rows, columns: Range<usize>) {
        assert!(self.bias.is_none());
        backend.rms_norm_columns(rows, columns, &self.weight, self.epsilon);
    }
}
