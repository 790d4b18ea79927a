//! A whole model as plain data. A family builds it from the config, before any weight is read.

use serde_json::{Value, json};

use super::blocks::{FeedForwardSpec, Identity, LayerInputsSpec, LayerSpec, MixerSpec, NormKind, NormSpec, identity};
use super::fingerprint;
use super::quantized::QuantizedFormat;
use super::rope::Rope;
use crate::backend::{self, Backend, OptionalOp, RopeTable};
use crate::checkpoint::Weights;
use crate::tensor::{CacheNeeds, HeadShape, Pointwise};

pub struct ModelSpec {
    pub hidden: usize,
    /// The config's `vocab_size`, which is the number of rows in the LM head. It may exceed the tokenizer's size.
    pub stride: usize,
    pub max_positions: usize,
    pub(super) heads: HeadShape,
    /// The model's RoPE variants. Attention layers refer to them by index.
    pub(super) ropes: Vec<Rope>,
    /// The names of the embedding's and the head's tensors.
    pub(super) embedding: String,
    pub(super) head: String,
    /// The config's `tie_word_embeddings`. The tied tensor may be stored under either name.
    pub(super) ties_head: bool,
    /// This is false for a classifier or an embedding model. The embedding then stands in for the LM head, whose logits
    /// only the health probe reads.
    pub has_lm_head: bool,
    pub(super) embedding_scale: Option<f32>,
    /// The name of a tensor with a learned embedding for each position, which is added to the token's.
    pub(super) position_table: Option<String>,
    pub(super) layer_inputs: Option<LayerInputsSpec>,
    pub(super) layers: Vec<LayerSpec>,
    pub(super) final_norm: NormSpec,
    /// A function that is applied to the LM head's output, such as a soft cap.
    pub(super) logit_function: Option<Pointwise>,
    /// The format of the linear modules that are stored quantized.
    pub(super) quantized: Option<QuantizedFormat>,
    /// Tensors that a checkpoint may have, but that transformers ignores.
    pub(super) unread_tensors: Vec<String>,
}

/// The shape of the routed experts that a mixture-of-experts model reports for each position.
#[derive(Clone)]
pub struct Routing {
    /// Says for each layer whether it has experts.
    pub has_experts: Vec<bool>,
    pub experts: usize,
    pub per_row: usize,
}

impl Routing {
    /// Returns the number of bytes in which an expert's id is stored and sent.
    pub fn id_bytes(&self) -> usize {
        if self.experts <= 256 { 1 } else { 2 }
    }

    pub fn position_bytes(&self) -> usize {
        self.has_experts.len() * self.per_row * self.id_bytes()
    }
}

impl ModelSpec {
    /// Returns the settings that affect the output but aren't in the weights, as text for the fingerprint.
    ///
    /// Users store fingerprints, so a new setting may appear here only for models that use it.
    pub fn identity(&self) -> String {
        let HeadShape { query_heads, kv_heads, .. } = self.heads;
        let epsilon = self.final_norm.epsilon;
        let layers: Vec<_> = self.layers.iter().map(LayerSpec::identity).collect();
        let frequencies = self.ropes.first().map(Rope::frequencies);
        let shared = json!([query_heads, kv_heads, epsilon, frequencies, layers]);
        fingerprint::config_text(shared, self.settings())
    }

    /// Returns the settings outside the layers in which the model differs from Llama.
    fn settings(&self) -> Identity {
        let is_basic =
            |rope: &Rope| *rope == self.ropes[0] && rope.magnitude == 1.0 && rope.width == self.heads.head_dim;
        let ropes = || self.ropes.iter().map(|rope| json!([rope.frequencies(), rope.magnitude])).collect();
        let long_forms: Vec<_> = self.ropes.iter().filter_map(Rope::long_form).collect();
        identity([
            ("rope", (!self.ropes.iter().all(is_basic)).then(ropes)),
            ("long_rope", (!long_forms.is_empty()).then(|| json!(long_forms))),
            ("embedding_scale", self.embedding_scale.map(Value::from)),
            ("logit_function", self.logit_function.map(|function| fingerprint::function_name(function).into())),
            ("norm_offset", (self.final_norm.kind == NormKind::RmsPlusOne).then_some(true.into())),
            ("layer_norm", (self.final_norm.kind == NormKind::Layer).then_some(true.into())),
            self.quantized
                .as_ref()
                .map(QuantizedFormat::identity)
                .map_or(("", None), |(name, value)| (name, Some(value))),
        ])
    }

    /// Returns an error if the device lacks an op that the model needs for sequences of up to `context` tokens.
    pub fn check_ops(&self, backend: &impl Backend, context: usize) -> backend::Result<()> {
        if self.final_norm.kind == NormKind::Layer {
            backend.check_op(OptionalOp::LayerNorm)?;
        }
        for layer in &self.layers {
            if let MixerSpec::Attention(attention) = &layer.mixer.block
                && let Some(scaling) =
                    attention.query_scaling.filter(|scaling| scaling.changes(context.saturating_sub(1)))
            {
                backend.check_op(OptionalOp::ScaleColumns { from_position: scaling.period })?;
            }
        }
        Ok(())
    }

    /// Returns true if `weights` have no floats to quantize. FP8 is close enough to them.
    pub fn is_quantized(&self, weights: &Weights) -> bool {
        weights.is_quantized() || !matches!(self.quantized, None | Some(QuantizedFormat::Fp8(_)))
    }

    /// Returns `None` for a model without experts.
    pub fn routing(&self) -> Option<Routing> {
        let experts = self.layers.iter().map(|layer| match &layer.feed_forward.block {
            FeedForwardSpec::GatedMlp(_) | FeedForwardSpec::UngatedMlp(_) | FeedForwardSpec::UnfusedMlp(_) => None,
            FeedForwardSpec::Experts(experts) => Some(&**experts),
            FeedForwardSpec::MlpAndExperts(both) => Some(&both.experts),
        });
        let first = experts.clone().flatten().next()?;
        let has_experts = experts.map(|experts| experts.is_some()).collect();
        Some(Routing { has_experts, experts: first.weights.count, per_row: first.per_row })
    }

    /// Makes this a model without an LM head. Like transformers, we ignore one that is stored all the same.
    pub(super) fn drop_lm_head(&mut self) {
        self.has_lm_head = false;
        self.unread_tensors.push(self.head.clone());
    }

    /// Fixes the settings that depend on the longest context that will be served.
    pub fn serve(&mut self, context: usize) {
        self.ropes.iter_mut().for_each(|rope| rope.serve(context));
    }

    /// Returns the length of the longest sequence that uses LongRoPE's short factors, if a longer one can be served.
    pub fn short_rope_tokens(&self) -> Option<usize> {
        self.ropes.iter().find_map(Rope::long_form).map(|(tokens, _)| tokens)
    }

    pub(super) fn load_ropes<B: Backend>(&self, backend: &mut B) -> backend::Result<Vec<RopeTable<B::Vector>>> {
        let load = |rope: &Rope| {
            Ok(RopeTable {
                frequencies: backend.load_vector(rope.frequencies())?,
                long_frequencies: rope.long_form().map(|(_, long)| backend.load_vector(long)).transpose()?,
                magnitude: rope.magnitude,
                layout: rope.layout.clone(),
            })
        };
        self.ropes.iter().map(load).collect()
    }

    /// Returns the position at which a token's attention takes as long as its weight matmuls.
    pub fn doubling_position(&self) -> usize {
        // Attention's multiply-adds run at about half the speed of those in the weight matmuls.
        let per_position: usize = self.layers.iter().map(|layer| layer.cost(self.hidden).per_position).sum();
        self.row_multiply_adds().div_ceil(2 * per_position.max(1))
    }

    /// Counts the multiply-adds of one row in the layers' weight matmuls.
    pub(super) fn row_multiply_adds(&self) -> usize {
        self.layers.iter().map(|layer| layer.cost(self.hidden).weights).fold(0, usize::saturating_add)
    }

    /// Returns true if the rows of an image have coordinates in place of positions, as with Qwen's M-RoPE.
    pub fn has_multimodal_rope(&self) -> bool {
        self.ropes.iter().any(|rope| !rope.layout.axes.is_empty())
    }

    pub fn cache_needs(&self) -> CacheNeeds {
        let mut needs = CacheNeeds { hidden: self.hidden, ..CacheNeeds::default() };
        self.layers.iter().for_each(|layer| layer.mixer.block.add_needs(&mut needs));
        needs
    }
}
