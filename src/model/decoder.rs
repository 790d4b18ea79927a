//! A pre-norm transformer decoder with rotary positions, grouped-query attention and a gated MLP.

use super::config::ModelConfig;
use super::layer::{Activations, Layer};
use super::precision::Precision;
use crate::backend::{self, Backend};
use crate::checkpoint::{LoadError, Weights};
use crate::sampling::{DecideTimes, HostLogits, PromptRow, RowLayout, Verification};
use crate::tensor::{Batch, PageId};

/// Prompt rows go through the head in tiles of at most so many bytes of logits, and so many rows.
const PROMPT_TILE_BYTES: usize = 16 << 20;
const PROMPT_TILE_ROWS: usize = 48;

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
    /// One more than the scheduler knows of.
    probe_page: PageId,
    activations: Activations<B::Rows>,
    logits: B::Logits,
    /// Apart from `logits`, since both are live in one step.
    prompt_logits: B::Logits,
}

impl<B: Backend> Decoder<B> {
    pub fn load(
        mut backend: B,
        weights: &Weights,
        config: &ModelConfig,
        layout: RowLayout,
        precision: Precision,
        cache_pages: usize,
    ) -> Result<Self, LoadError> {
        let mut table = |name: &str| -> Result<_, LoadError> {
            Ok(backend.load_matrix(
                &[weights.tensor(name, &[config.stride, config.hidden])?],
                precision.table_quantization(),
            )?)
        };
        // A tied checkpoint may keep the shared table under either name.
        let names = ["model.embed_tokens.weight", "lm_head.weight"];
        let embedding = table(if config.tied_head && !weights.has(names[0]) { names[1] } else { names[0] })?;
        let head = if config.tied_head { None } else { Some(table(names[1])?) };
        let layers = (0..config.layers.len())
            .map(|index| Layer::load(&mut backend, weights, config, precision.quantization, index));
        Ok(Self {
            layers: layers.collect::<Result<_, _>>()?,
            final_norm: backend.load_vector(weights.tensor("model.norm.weight", &[config.hidden])?.values())?,
            rope_frequencies: backend.load_vector(config.rope.frequencies(config.heads.head_dim))?,
            cache: backend.new_cache(config.cache_shape(precision.kv_dtype, cache_pages + 1))?,
            probe_page: cache_pages as PageId,
            backend,
            config: config.clone(),
            layout,
            embedding,
            head,
            activations: Activations::default(),
            logits: B::Logits::default(),
            prompt_logits: B::Logits::default(),
        })
    }

    pub fn layout(&self) -> RowLayout {
        self.layout
    }

    /// One pass over all rows, which leaves the logits of those that decide a token for [`Self::decide`].
    pub fn forward(&mut self, batch: &Batch) {
        let (backend, activations) = (&mut self.backend, &mut self.activations);
        backend.begin_step(batch, &self.rope_frequencies);
        backend.embed(&self.embedding, batch.tokens(), &mut activations.residual);
        for layer in &self.layers {
            layer.forward(backend, batch, &mut self.cache, activations);
        }
        let Activations { residual, normed, .. } = activations;
        backend.rms_norm(residual, &self.final_norm, self.config.norm_epsilon, normed);
        backend.store_states(normed, batch, &mut self.cache);
        backend.load_states(&mut self.cache, batch.head_slots(), normed);
        backend.project_logits(normed, self.head.as_ref().unwrap_or(&self.embedding), &mut self.logits);
    }

    pub fn decide(&mut self, sequences: &mut [Verification]) -> backend::Result<DecideTimes> {
        self.backend.decide(&self.logits, self.layout, sequences)
    }

    /// The rows that the last pass left.
    pub fn host_logits(&mut self) -> backend::Result<HostLogits<'_>> {
        self.backend.stage(&self.logits, self.layout)
    }

    /// The logits of a fixed input, which a sound back end always computes alike.
    pub fn probe(&mut self) -> backend::Result<Vec<u8>> {
        let (mut batch, mut row) = (Batch::default(), Vec::new());
        batch.push([0, 0], 0, &[self.probe_page], 1);
        self.forward(&batch);
        self.host_logits()?.export_row(0, &mut row)?;
        Ok(row)
    }

    /// The most prompt rows that should have logits at once.
    pub fn prompt_tile_rows(&self) -> usize {
        (PROMPT_TILE_BYTES / size_of::<f32>() / self.layout.stride()).clamp(1, PROMPT_TILE_ROWS)
    }

    /// Makes the logits of positions that any earlier pass computed.
    pub fn project_prompt(&mut self, slots: &[usize]) {
        assert!(slots.len() <= self.prompt_tile_rows());
        let states = &mut self.activations.normed;
        self.backend.load_states(&mut self.cache, slots, states);
        self.backend.project_logits(states, self.head.as_ref().unwrap_or(&self.embedding), &mut self.prompt_logits);
    }

    pub fn score_prompt(&mut self, rows: &mut [PromptRow]) -> backend::Result<()> {
        self.backend.score(&self.prompt_logits, self.layout, rows)
    }
}
