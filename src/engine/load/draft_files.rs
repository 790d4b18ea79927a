//! Loads a second network beside the served one, to draft for it.

use std::any::Any;

use crate::backend::{self, Backend};
use crate::checkpoint::{Checkpoint, LoadError, UnusedWeights, Weights};
use crate::engine::cache::StoreSpec;
use crate::engine::draft::{DraftModelDrafter, Drafter, HiddenStateDrafter, SelfDrafter};
use crate::engine::runner::ModelRunner;
use crate::model::{Architecture, DrafterSpec, ModelSpec, Network, StateDrafter};
use crate::sampling::RowLayout;
use crate::tensor::{Arithmetic, KvDtype, PageGroups, Quantization};
use crate::text::Tokenizer;

#[derive(Clone, PartialEq)]
pub enum DraftSource {
    /// A Hub id or a path.
    Named(String),
    /// A quantized copy of the target.
    Copy,
    /// The target's MTP head, if it has one.
    OwnHead,
}

#[derive(Clone)]
pub struct DraftSpec {
    pub source: DraftSource,
    /// The type to quantize the weights to. Weights that are already quantized stay as they are, unless they are a copy
    /// of the target's.
    pub quantization: Option<Quantization>,
}

enum Kind {
    Model { spec: ModelSpec, layout: RowLayout, is_copy: bool },
    HiddenStates(DrafterSpec),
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
        let name = checkpoint.name();
        let is_copy = draft.source == DraftSource::Copy;
        if let Some(spec) = DrafterSpec::read(checkpoint, target)? {
            let weights = DrafterSpec::open_weights(checkpoint, unused)?;
            return Ok(Self { weights, kind: Kind::HiddenStates(spec), quantization: draft.quantization });
        }
        let architecture = Architecture::read(checkpoint)?;
        if !architecture.spec.has_lm_head {
            let problem = "is a classifier or an embedding model, and can't generate drafts";
            return Err(LoadError::new(format!("--draft-model {name} {problem}")));
        }
        let vocabulary = tokenizer.bytes().vocabulary();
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
        Some(Self { weights, kind: Kind::HiddenStates(spec), quantization: draft.quantization })
    }

    pub fn weight_bytes(&self, arithmetic: Arithmetic) -> Result<usize, LoadError> {
        match &self.kind {
            Kind::Model { spec, .. } => spec.loaded_bytes(&self.weights, self.quantization, arithmetic),
            Kind::HiddenStates(_) => Ok(self.weights.loaded_bytes(|_| self.quantization, arithmetic, None)),
        }
    }

    /// Returns the memory of the drafter's own KV cache, beside a target's cache of `pages`.
    pub fn cache_bytes<B: Backend>(&self, target_dtype: KvDtype, pages: usize) -> usize {
        match &self.kind {
            Kind::Model { is_copy: true, .. } => 0,
            Kind::Model { spec, .. } => DraftModelDrafter::<B>::cache_bytes(spec, pages),
            Kind::HiddenStates(spec) => HiddenStateDrafter::<B>::cache_bytes(spec, target_dtype, pages),
        }
    }

    /// Returns how many spare pages the drafter needs in the target's cache.
    pub fn spare_pages<B: Backend>(&self, target: &PageGroups) -> usize {
        if matches!(self.kind, Kind::Model { is_copy: true, .. }) { SelfDrafter::<B>::spare_pages(target) } else { 0 }
    }

    pub fn load<B: Backend>(self, backend: &mut B, context: usize) -> Result<DraftWeights<B>, LoadError> {
        match self.kind {
            Kind::Model { mut spec, layout, is_copy } => {
                spec.check_ops(backend, context)?;
                spec.serve(context);
                let network = Network::load(backend, &self.weights, &spec, layout, self.quantization)?;
                Ok(DraftWeights::Model { network, spec, is_copy })
            }
            Kind::HiddenStates(mut spec) => {
                spec.serve(context);
                let network = StateDrafter::load(backend, &self.weights, &spec, self.quantization)?;
                Ok(DraftWeights::HiddenStates { network, spec })
            }
        }
    }
}

/// A drafter's network on the back end, without a KV cache.
#[expect(clippy::large_enum_variant, reason = "There is one for each drafter, and it lasts only while it loads.")]
pub(super) enum DraftWeights<B: Backend> {
    Model { network: Network<B>, spec: ModelSpec, is_copy: bool },
    HiddenStates { network: StateDrafter<B>, spec: DrafterSpec },
}

impl<B: Backend> DraftWeights<B> {
    /// Makes the drafter, beside a target's cache of `pages`.
    pub fn into_drafter(
        self,
        backend: &mut B,
        target: &StoreSpec,
        target_dtype: KvDtype,
        pages: usize,
    ) -> backend::Result<Box<dyn Drafter<ModelRunner<B>>>> {
        Ok(match self {
            Self::Model { network, spec, is_copy: true } => {
                Box::new(SelfDrafter::new(network, spec.max_positions, target.spare_range(pages)))
            }
            Self::Model { network, spec, .. } => Box::new(DraftModelDrafter::new(backend, network, &spec, pages)?),
            Self::HiddenStates { network, spec } => {
                Box::new(HiddenStateDrafter::new(backend, network, &spec, target_dtype, pages)?)
            }
        })
    }

    /// Returns the network in the form that [`Drafter::swap_weights`] takes.
    pub fn into_update(self) -> Box<dyn Any + Send> {
        match self {
            Self::Model { network, .. } => Box::new(network),
            Self::HiddenStates { network, .. } => Box::new(network),
        }
    }
}
