//! A model's weights on a back end, and the forward pass through them.

#[cfg(test)]
mod tests;

use std::sync::Arc;

use super::blocks::{Activations, Layer, LayerInputs, Loader, Norm, Pass, ProductLayout, Stage};
use super::cache::ModelCache;
use super::heads::Head;
use super::spec::ModelSpec;
use crate::backend::{self, AdaptedRows, Backend, RopeTable};
use crate::checkpoint::{LoadError, Weights};
use crate::sampling::RowLayout;
use crate::tensor::{Batch, Pointwise, Quantization};

/// A point in the forward pass from which a drafter may read auxiliary hidden states.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tap {
    /// The residual stream after this many layers.
    Residual(usize),
    /// The output of the final norm.
    Normed,
}

/// A loaded model. It holds only weights, so that several networks can share a back end, its buffers and even a cache.
pub struct Network<B: Backend> {
    pub layout: RowLayout,
    /// The hash of the weights as they were stored.
    pub digest: u128,
    pub has_weight_only: bool,
    pub products: Vec<ProductLayout>,
    /// A classifier's head. It is kept here so that a weight update replaces it together with the layers.
    pub score_head: Option<Arc<Head>>,
    pub(super) embedding: B::Matrix,
    embedding_scale: Option<f32>,
    position_table: Option<B::Matrix>,
    layer_inputs: Option<LayerInputs<B>>,
    layers: Vec<Layer<B>>,
    final_norm: Norm<B>,
    /// The LM head, or `None` if it is tied to the embedding.
    head: Option<B::Matrix>,
    logit_function: Option<Pointwise>,
    ropes: Vec<RopeTable<B::Vector>>,
}

impl<B: Backend> Network<B> {
    pub fn load(
        backend: &mut B,
        weights: &Weights,
        spec: &ModelSpec,
        layout: RowLayout,
        quantization: Option<Quantization>,
    ) -> Result<Self, LoadError> {
        let mut loader = Loader::new(backend, weights, spec.hidden, quantization, spec.quantized.as_ref());
        let tables = spec.tables(weights)?;
        let embedding = loader.table(tables.embedding, spec.stride, spec.hidden)?;
        let head = tables.head.map(|name| loader.head(name, spec.stride)).transpose()?;
        let load_positions = |name: &String| loader.table(name, spec.max_positions, spec.hidden);
        let position_table = spec.position_table.as_ref().map(load_positions).transpose()?;
        let layer_inputs =
            spec.layer_inputs.as_ref().map(|inputs| inputs.load(&mut loader, spec.stride)).transpose()?;
        loader.digest.end_section();
        let mut layers = Vec::new();
        for layer in &spec.layers {
            layers.push(layer.load(&mut loader)?);
            loader.digest.end_section();
        }
        let final_norm = spec.final_norm.load(&mut loader)?;
        let ropes = spec.load_ropes(loader.backend)?;
        spec.unread_tensors.iter().for_each(|name| weights.skip(name));
        weights.check_all_read()?;
        let digest = loader.digest.finish();
        let &ModelSpec { embedding_scale, logit_function, .. } = spec;
        Ok(Self {
            layout,
            digest,
            has_weight_only: weights.has_weight_only(),
            products: loader.products,
            score_head: None,
            embedding,
            embedding_scale,
            position_table,
            layer_inputs,
            layers,
            final_norm,
            head,
            logit_function,
            ropes,
        })
    }

    pub fn with_score_head(mut self, head: Option<Head>) -> Self {
        self.score_head = head.map(Arc::new);
        self
    }

    /// Runs all rows through the layers, and stores each row's final hidden state in the cache.
    ///
    /// `tap` is called with the hidden states at every [`Tap`], in order.
    pub fn forward(
        &self,
        backend: &mut B,
        batch: &Batch,
        adapted: &[AdaptedRows<B::Adapter>],
        cache: &mut ModelCache<B>,
        activations: &mut Activations<B::Rows>,
        mut tap: impl FnMut(&mut B, Tap, &B::Rows),
    ) {
        let Activations { stream, layer_inputs } = activations;
        backend.begin_pass(batch, &self.ropes);
        backend.embed(&self.embedding, batch.tokens(), &mut stream.residual);
        if let Some(scale) = self.embedding_scale {
            backend.map_rows(&mut stream.residual, Pointwise::Scale(scale));
        }
        let (image_rows, features) = batch.images();
        if !image_rows.is_empty() {
            backend.replace_rows(&mut stream.residual, image_rows, features);
        }
        if let Some(table) = &self.position_table {
            let positions = Vec::from_iter(batch.positions().iter().map(|&position| position as u32));
            backend.embed(table, &positions, &mut stream.normed);
            backend.add_rows(&mut stream.residual, &stream.normed);
        }
        if let Some(inputs) = &self.layer_inputs {
            inputs.forward(backend, adapted, batch, &stream.residual, &mut stream.normed, layer_inputs);
        }
        let mut pass = Pass { backend, batch, adapted, pages: &mut cache.0, layer_inputs, stage: Stage::Whole };
        for (index, layer) in self.layers.iter().enumerate() {
            tap(pass.backend, Tap::Residual(index), &stream.residual);
            layer.forward(&mut pass, stream);
        }
        tap(backend, Tap::Residual(self.layers.len()), &stream.residual);
        self.final_norm.forward(backend, &stream.residual, &mut stream.normed);
        tap(backend, Tap::Normed, &stream.normed);
        backend.store_states(&stream.normed, batch, &mut cache.0);
    }

    /// Computes the logits of the positions in `slots`, from the final hidden states that this or an earlier pass
    /// cached.
    pub fn project_logits(
        &self,
        backend: &mut B,
        cache: &ModelCache<B>,
        slots: &[usize],
        activations: &mut Activations<B::Rows>,
        logits: &mut B::Logits,
    ) {
        let states = &mut activations.stream.normed;
        backend.load_states(&cache.0, slots, states);
        backend.project_logits(states, self.head(), self.logit_function, logits);
    }

    /// Returns the final hidden states of the positions in `slots`, one after another.
    pub fn final_states<'a>(
        &self,
        backend: &'a mut B,
        cache: &ModelCache<B>,
        slots: &[usize],
        activations: &'a mut Activations<B::Rows>,
    ) -> backend::Result<&'a [f32]> {
        let states = &mut activations.stream.normed;
        backend.load_states(&cache.0, slots, states);
        backend.stage_rows(states)
    }

    pub(super) fn head(&self) -> &B::Matrix {
        self.head.as_ref().unwrap_or(&self.embedding)
    }
}
