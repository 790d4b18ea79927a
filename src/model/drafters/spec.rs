//! A drafter as plain data, before any weight is read.

use super::block::{BlockLayout, BlockSpec};
use super::chain::ChainSpec;
use crate::checkpoint::{Checkpoint, LoadError, UnusedWeights, Weights};
use crate::model::blocks::{AttentionSpec, MixerSpec};
use crate::model::families::Architecture;
use crate::model::network::Tap;
use crate::model::spec::ModelSpec;
use crate::tensor::{CacheNeeds, Span};

/// These replacements give a drafter's layers the tensor names that the model families use.
const RENAMES: [(&str, &str); 3] = [("model.", ""), ("midlayer.", "layers.0."), ("layers.", "model.layers.")];

pub(super) enum Form {
    Block(BlockSpec),
    Chain(ChainSpec),
}

pub struct DrafterSpec {
    /// The drafter's label in the metrics.
    pub name: &'static str,
    /// The layers, described as if they were a model.
    pub(super) body: ModelSpec,
    /// The target's hidden states that the drafter reads, in the order in which they are concatenated. Each has
    /// `tap_width` columns.
    pub(super) taps: Vec<Tap>,
    pub(super) tap_width: usize,
    /// The size of the drafter's vocabulary, which may be smaller than the target's.
    pub(super) head_rows: usize,
    pub(super) form: Form,
}

impl DrafterSpec {
    /// Returns the target's MTP head and its tensors, if `weights` have one.
    pub fn of_own_head<'a>(target: &Architecture, weights: &Weights<'a>) -> Option<(Self, Weights<'a>)> {
        let weights = weights.of_draft_head(&RENAMES)?;
        let mut body = target.draft_head()?;
        attention_layers(&mut body).for_each(|attention| attention.span = Span::AfterFirst);
        let taps = vec![Tap::Normed];
        let tap_width = body.hidden;
        let head_rows = body.stride;
        Some((Self { name: "mtp", body, taps, tap_width, head_rows, form: Form::Chain(ChainSpec::Mtp) }, weights))
    }

    pub fn open_weights(checkpoint: &Checkpoint, unused: UnusedWeights) -> Result<Weights<'_>, LoadError> {
        Weights::of_drafter(checkpoint, &RENAMES, unused)
    }

    /// Returns the block's layout, or `None` for a drafter that makes one token in each pass.
    pub fn block(&self) -> Option<BlockLayout> {
        if let Form::Block(block) = &self.form { Some(block.layout) } else { None }
    }

    /// Returns what the drafter stores in its cache. Block drafters store no hidden states.
    pub fn cache_needs(&self) -> CacheNeeds {
        CacheNeeds { hidden: if self.block().is_some() { 0 } else { self.body.hidden }, ..self.body.cache_needs() }
    }

    pub fn serve(&mut self, context: usize) {
        self.body.serve(context);
    }

    pub(super) fn aux_hidden_width(&self) -> usize {
        self.taps.len() * self.tap_width
    }
}

pub(super) fn attention_layers(body: &mut ModelSpec) -> impl Iterator<Item = &mut AttentionSpec> {
    body.layers.iter_mut().filter_map(|layer| match &mut layer.mixer.block {
        MixerSpec::Attention(attention) => Some(&mut **attention),
        MixerSpec::DeltaNet(_) => None,
    })
}
