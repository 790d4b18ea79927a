//! Loads a second network beside the served one, to draft for it.

use crate::backend::Backend;
use crate::checkpoint::{Checkpoint, LoadError, UnusedWeights, Weights};
use crate::engine::cache::DraftContextSpec;
use crate::engine::draft::DraftModel;
use crate::engine::runner::DraftNetwork;
use crate::model::{Architecture, DrafterSpec, ModelSpec, Network, StateDrafter};
use crate::sampling::RowLayout;
use crate::tensor::{KvDtype, PageFormat, Quantization};
use crate::text::Tokenizer;

#[derive(Clone, PartialEq)]
pub enum DraftSource {
    /// A Hub id or a path.
    Named(String),
    Copy,
    /// The target's MTP head, if it has one.
    OwnHead,
}

#[derive(Clone)]
pub struct DraftSpec {
    pub source: DraftSource,
    /// The type to quantize the weights to. A file that is quantized already stays as it is, unless it is the target's.
    pub quantization: Option<Quantization>,
}

enum Kind {
    Model { spec: ModelSpec, layout: RowLayout, is_copy: bool },
    Reader(DrafterSpec),
}

/// A drafter that has been checked against the target, but takes no memory yet.
pub(super) struct DraftFiles<'a> {
    weights: Weights<'a>,
    kind: Kind,
    quantization: Option<Quantization>,
}

impl<'a> DraftFiles<'a> {
    /// Opens a drafter in a checkpoint of its own, or the target's checkpoint a second time.
    pub fn open(
        draft: &DraftSpec,
        checkpoint: &'a Checkpoint,
        (target, tokenizer): (&Architecture, &Tokenizer),
        unused: UnusedWeights,
    ) -> Result<Self, LoadError> {
        let (name, is_copy) = (checkpoint.name(), draft.source == DraftSource::Copy);
        if let Some(spec) = DrafterSpec::read(checkpoint, target)? {
            let weights = DrafterSpec::open_weights(checkpoint, unused)?;
            return Ok(Self { weights, kind: Kind::Reader(spec), quantization: draft.quantization });
        }
        let (architecture, vocabulary) = (Architecture::read(checkpoint)?, tokenizer.bytes().vocabulary());
        if !is_copy {
            let own = Tokenizer::load(checkpoint, architecture.spec.stride)?;
            if !own.bytes().agrees_with(tokenizer.bytes()) {
                return Err(LoadError::new(format!(
                    "--draft-model {name} has another tokenizer than the model ({} ids against {vocabulary}, which \
                     must all stand for the same bytes); use a model of the same family, or `self`",
                    own.bytes().vocabulary()
                )));
            }
        }
        let layout = RowLayout::new(name, vocabulary, architecture.spec.stride).map_err(LoadError::new)?;
        let weights = architecture.open_weights(checkpoint, unused)?;
        let quantization = draft.quantization.filter(|_| is_copy || !weights.is_quantized());
        Ok(Self { weights, kind: Kind::Model { spec: architecture.spec, layout, is_copy }, quantization })
    }

    /// Returns `None` if the target's `weights` have no MTP head.
    pub fn of_own_head(draft: &DraftSpec, target: &Architecture, weights: &Weights<'a>) -> Option<Self> {
        let (spec, weights) = DrafterSpec::of_own_head(target, weights)?;
        Some(Self { weights, kind: Kind::Reader(spec), quantization: draft.quantization })
    }

    pub fn weight_bytes(&self) -> Result<usize, LoadError> {
        match &self.kind {
            Kind::Model { spec, .. } => spec.loaded_bytes(&self.weights, self.quantization),
            Kind::Reader(_) => Ok(self.weights.loaded_bytes(|_| self.quantization, None)),
        }
    }

    pub fn context(&self, target_dtype: KvDtype) -> DraftContextSpec {
        match &self.kind {
            Kind::Model { is_copy: true, .. } => DraftContextSpec::Borrowed,
            Kind::Model { spec, .. } => DraftContextSpec::mirrored(spec),
            Kind::Reader(spec) => DraftContextSpec::Tapped(PageFormat::new(&spec.cache_needs(), target_dtype, 0)),
        }
    }

    pub fn model(&self) -> DraftModel {
        match self.kind {
            Kind::Model { ref spec, is_copy, .. } => DraftModel {
                name: if is_copy { "self" } else { "model" },
                is_copy,
                max_positions: spec.max_positions,
                block: None,
            },
            // Their configs state the length that they were trained on, and they still help beyond it.
            Kind::Reader(ref spec) => {
                DraftModel { name: spec.name, is_copy: false, max_positions: usize::MAX, block: spec.block() }
            }
        }
    }

    pub fn load<B: Backend>(self, backend: &mut B, context: usize) -> Result<DraftNetwork<B>, LoadError> {
        match self.kind {
            Kind::Model { mut spec, layout, .. } => {
                spec.serve(context);
                Network::load(backend, &self.weights, &spec, layout, self.quantization).map(DraftNetwork::Model)
            }
            Kind::Reader(mut spec) => {
                spec.serve(context);
                StateDrafter::load(backend, &self.weights, &spec, self.quantization).map(DraftNetwork::Reader)
            }
        }
    }
}
