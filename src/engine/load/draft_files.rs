//! Loads a second network beside the served one, to draft for it.

use crate::backend::Backend;
use crate::checkpoint::{Checkpoint, LoadError, UnusedWeights, Weights};
use crate::engine::cache::DraftContextSpec;
use crate::engine::draft::DraftModel;
use crate::model::{Architecture, ModelSpec, Network};
use crate::sampling::RowLayout;
use crate::tensor::Quantization;
use crate::text::Tokenizer;

#[derive(Clone)]
pub struct DraftSpec {
    /// The draft model's Hub id or path, or `None` for a copy of the target.
    pub source: Option<String>,
    /// The type to quantize the weights to. A file that is quantized already stays as it is, unless it is the target's.
    pub quantization: Option<Quantization>,
}

/// A draft model that has been checked against the target, but takes no memory yet.
pub(super) struct DraftFiles<'a> {
    weights: Weights<'a>,
    spec: ModelSpec,
    layout: RowLayout,
    is_copy: bool,
    quantization: Option<Quantization>,
}

impl<'a> DraftFiles<'a> {
    pub fn open(
        draft: &DraftSpec,
        checkpoint: &'a Checkpoint,
        target: &Tokenizer,
        unused: UnusedWeights,
    ) -> Result<Self, LoadError> {
        let (architecture, vocabulary) = (Architecture::read(checkpoint)?, target.bytes().vocabulary());
        if let Some(name) = &draft.source {
            let tokenizer = Tokenizer::load(checkpoint, architecture.spec.stride)?;
            if !tokenizer.bytes().agrees_with(target.bytes()) {
                return Err(LoadError::new(format!(
                    "--draft-model {name} has another tokenizer than the model ({} ids against {vocabulary}, which \
                     must all stand for the same bytes); use a model of the same family, or `self`",
                    tokenizer.bytes().vocabulary()
                )));
            }
        }
        let name = draft.source.as_deref().unwrap_or("the model");
        let layout = RowLayout::new(name, vocabulary, architecture.spec.stride).map_err(LoadError::new)?;
        let (weights, is_copy) = (architecture.open_weights(checkpoint, unused)?, draft.source.is_none());
        let quantization = draft.quantization.filter(|_| is_copy || !weights.is_quantized());
        Ok(Self { weights, spec: architecture.spec, layout, is_copy, quantization })
    }

    pub fn weight_bytes(&self) -> Result<usize, LoadError> {
        self.spec.loaded_bytes(&self.weights, self.quantization)
    }

    pub fn context(&self) -> DraftContextSpec {
        if self.is_copy { DraftContextSpec::Borrowed } else { DraftContextSpec::mirrored(&self.spec) }
    }

    pub fn model(&self) -> DraftModel {
        DraftModel { is_copy: self.is_copy, max_positions: self.spec.max_positions }
    }

    pub fn load<B: Backend>(mut self, backend: &mut B, context: usize) -> Result<Network<B>, LoadError> {
        self.spec.serve(context);
        Network::load(backend, &self.weights, &self.spec, self.layout, self.quantization)
    }
}
