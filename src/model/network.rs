//! A pre-norm transformer decoder with rotary positions, grouped-query attention and a gated MLP.

use super::config::ModelConfig;
use super::layer::{Activations, Layer};
use crate::backend::Backend;
use crate::checkpoint::{LoadError, Weights};
use crate::sampling::RowLayout;
use crate::tensor::{Batch, Quantization};

/// Weights only, so that several networks can share a back end, its buffers and even a cache.
pub struct Network<B: Backend> {
    pub layout: RowLayout,
    epsilon: f32,
    embedding: B::Matrix,
    layers: Vec<Layer<B>>,
    final_norm: B::Vector,
    /// None when the head is the embedding.
    head: Option<B::Matrix>,
    rope_frequencies: B::Vector,
}

impl<B: Backend> Network<B> {
    pub fn load(
        backend: &mut B,
        weights: &Weights,
        config: &ModelConfig,
        layout: RowLayout,
        quantization: Option<Quantization>,
    ) -> Result<Self, LoadError> {
        // The error of the embedding and the head goes straight into every logit.
        let of_tables = quantization.and(Some(Quantization::Q8_0));
        let mut table = |name: &str| -> Result<_, LoadError> {
            Ok(backend.load_matrix(&[weights.tensor(name, &[config.stride, config.hidden])?], of_tables)?)
        };
        // A tied checkpoint may keep the shared table under either name.
        let names = ["model.embed_tokens.weight", "lm_head.weight"];
        let embedding = table(if config.tied_head && !weights.has(names[0]) { names[1] } else { names[0] })?;
        let head = if config.tied_head { None } else { Some(table(names[1])?) };
        let layers = (0..config.layers.len()).map(|index| Layer::load(backend, weights, config, quantization, index));
        let network = Self {
            layers: layers.collect::<Result<_, _>>()?,
            final_norm: backend.load_vector(weights.tensor("model.norm.weight", &[config.hidden])?.values())?,
            rope_frequencies: backend.load_vector(config.rope.frequencies(config.heads.head_dim))?,
            epsilon: config.norm_epsilon,
            layout,
            embedding,
            head,
        };
        weights.check_all_read()?;
        Ok(network)
    }

    /// One pass over all rows, which leaves the logits of those that decide a token.
    pub fn forward(
        &self,
        backend: &mut B,
        batch: &Batch,
        cache: &mut B::Cache,
        activations: &mut Activations<B::Rows>,
        logits: &mut B::Logits,
    ) {
        backend.begin_step(batch, &self.rope_frequencies);
        backend.embed(&self.embedding, batch.tokens(), &mut activations.residual);
        for layer in &self.layers {
            layer.forward(backend, batch, cache, activations);
        }
        let Activations { residual, normed, .. } = activations;
        backend.rms_norm(residual, &self.final_norm, self.epsilon, normed);
        backend.store_states(normed, batch, cache);
        self.project(backend, cache, batch.head_slots(), normed, logits);
    }

    /// Makes the logits of positions that any earlier pass computed.
    pub fn project(
        &self,
        backend: &mut B,
        cache: &mut B::Cache,
        slots: &[usize],
        states: &mut B::Rows,
        logits: &mut B::Logits,
    ) {
        backend.load_states(cache, slots, states);
        backend.project_logits(states, self.head.as_ref().unwrap_or(&self.embedding), logits);
    }
}
