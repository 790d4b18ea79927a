//! A pre-norm transformer decoder with rotary positions, grouped-query attention and a gated MLP.

use super::config::ModelConfig;
use crate::backend::{self, Attention, Backend, BackendError};
use crate::checkpoint::{LoadError, Weights};
use crate::sampling::{DecideTimes, RowLayout, Verification};
use crate::tensor::{Batch, KvShape};

impl From<BackendError> for LoadError {
    fn from(error: BackendError) -> Self {
        Self::new(error)
    }
}

struct Layer<B: Backend> {
    attention_norm: B::Vector,
    qkv: B::Matrix,
    attention_out: B::Matrix,
    mlp_norm: B::Vector,
    gate_and_up: B::Matrix,
    down: B::Matrix,
}

impl<B: Backend> Layer<B> {
    fn load(backend: &mut B, weights: &Weights, config: &ModelConfig, index: usize) -> Result<Self, LoadError> {
        let tensor =
            |name: &str, shape: &[usize]| weights.tensor(&format!("model.layers.{index}.{name}.weight"), shape);
        let ModelConfig { hidden, intermediate, heads, .. } = *config;
        Ok(Self {
            attention_norm: backend.load_vector(tensor("input_layernorm", &[hidden])?.values().collect())?,
            qkv: backend.load_matrix(&[
                tensor("self_attn.q_proj", &[heads.query_width(), hidden])?,
                tensor("self_attn.k_proj", &[heads.kv_width(), hidden])?,
                tensor("self_attn.v_proj", &[heads.kv_width(), hidden])?,
            ])?,
            attention_out: backend.load_matrix(&[tensor("self_attn.o_proj", &[hidden, heads.query_width()])?])?,
            mlp_norm: backend.load_vector(tensor("post_attention_layernorm", &[hidden])?.values().collect())?,
            gate_and_up: backend.load_gated_matrix(
                tensor("mlp.gate_proj", &[intermediate, hidden])?,
                tensor("mlp.up_proj", &[intermediate, hidden])?,
            )?,
            down: backend.load_matrix(&[tensor("mlp.down_proj", &[hidden, intermediate])?])?,
        })
    }
}

/// Buffers that every layer of every step reuses.
#[derive(Default)]
struct Activations<R> {
    residual: R,
    normed: R,
    qkv: R,
    inner: R,
}

pub struct Decoder<B: Backend> {
    backend: B,
    config: ModelConfig,
    layout: RowLayout,
    embedding: B::Matrix,
    layers: Vec<Layer<B>>,
    final_norm: B::Vector,
    /// None when the head is the embedding.
    head: Option<B::Matrix>,
    rope_frequencies: B::Vector,
    cache: B::Cache,
    activations: Activations<B::Rows>,
    logits: B::Logits,
}

impl<B: Backend> Decoder<B> {
    pub fn load(
        mut backend: B,
        weights: &Weights,
        config: &ModelConfig,
        layout: RowLayout,
        cache_pages: usize,
    ) -> Result<Self, LoadError> {
        let mut table = |name: &str| -> Result<_, LoadError> {
            Ok(backend.load_matrix(&[weights.tensor(name, &[config.stride, config.hidden])?])?)
        };
        // A tied checkpoint may keep the shared table under either name.
        let names = ["model.embed_tokens.weight", "lm_head.weight"];
        let embedding = table(if config.tied_head && !weights.has(names[0]) { names[1] } else { names[0] })?;
        let head = if config.tied_head { None } else { Some(table(names[1])?) };
        let layers = (0..config.layers).map(|index| Layer::load(&mut backend, weights, config, index));
        Ok(Self {
            layers: layers.collect::<Result<_, _>>()?,
            final_norm: backend
                .load_vector(weights.tensor("model.norm.weight", &[config.hidden])?.values().collect())?,
            rope_frequencies: backend.load_vector(config.rope.frequencies(config.heads.head_dim))?,
            cache: backend.new_cache(KvShape { layers: config.layers, heads: config.heads, pages: cache_pages })?,
            backend,
            config: config.clone(),
            layout,
            embedding,
            head,
            activations: Activations::default(),
            logits: B::Logits::default(),
        })
    }

    pub fn layout(&self) -> RowLayout {
        self.layout
    }

    /// One pass over all rows, which leaves the logits of the batch's head rows for [`Self::decide`].
    pub fn forward(&mut self, batch: &Batch) {
        let (backend, epsilon) = (&mut self.backend, self.config.norm_epsilon);
        let Activations { residual, normed, qkv, inner } = &mut self.activations;
        backend.begin_step(batch, &self.rope_frequencies);
        backend.embed(&self.embedding, batch.tokens(), residual);
        for (index, layer) in self.layers.iter().enumerate() {
            backend.rms_norm(residual, &layer.attention_norm, epsilon, normed);
            backend.project(normed, &layer.qkv, qkv);
            backend.attend(Attention { layer: index }, batch, qkv, &mut self.cache, inner);
            backend.project_onto(inner, &layer.attention_out, residual);
            backend.rms_norm(residual, &layer.mlp_norm, epsilon, normed);
            backend.project(normed, &layer.gate_and_up, inner);
            backend.project_onto(inner, &layer.down, residual);
        }
        backend.gather(residual, batch.head_rows(), inner);
        backend.rms_norm(inner, &self.final_norm, epsilon, normed);
        backend.project_logits(normed, self.head.as_ref().unwrap_or(&self.embedding), &mut self.logits);
    }

    pub fn decide(&mut self, sequences: &mut [Verification]) -> backend::Result<DecideTimes> {
        self.backend.decide(&self.logits, self.layout, sequences)
    }

    pub fn export_row(&mut self, row: usize, out: &mut Vec<u8>) -> backend::Result<()> {
        self.backend.export_row(&self.logits, self.layout, row, out)
    }
}
