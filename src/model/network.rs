//! A model's weights on a back end, and the forward pass through them.

#[cfg(test)]
mod tests;

use super::blocks::{Activations, Layer, Loader, Norm, Pass};
use super::cache::ModelCache;
use super::digest::TensorRole;
use super::spec::ModelSpec;
use super::tables::table_quantization;
use crate::backend::Backend;
use crate::checkpoint::{LoadError, Weights};
use crate::sampling::RowLayout;
use crate::tensor::{Batch, Quantization};

/// It holds only weights, so that several networks can share a back end, its buffers and even a cache.
pub struct Network<B: Backend> {
    pub layout: RowLayout,
    /// The hash of the weights as they were stored.
    pub digest: u128,
    embedding: B::Matrix,
    layers: Vec<Layer<B>>,
    final_norm: Norm<B>,
    /// It is `None` when the head is the embedding.
    head: Option<B::Matrix>,
    rope_frequencies: B::Vector,
}

impl<B: Backend> Network<B> {
    pub fn load(
        backend: &mut B,
        weights: &Weights,
        spec: &ModelSpec,
        layout: RowLayout,
        quantization: Option<Quantization>,
    ) -> Result<Self, LoadError> {
        let mut loader = Loader::new(backend, weights, spec.hidden, quantization);
        let mut table = |name: &str| -> Result<_, LoadError> {
            let tensor = loader.tensor(TensorRole::Matrix, name, &[spec.stride, spec.hidden])?;
            Ok(loader.backend.load_matrix(&[tensor], table_quantization(quantization))?)
        };
        let tables = spec.tables(weights)?;
        let (embedding, head) = (table(tables.embedding)?, tables.head.map(table).transpose()?);
        loader.digest.end_section();
        let mut layers = Vec::new();
        for layer in &spec.layers {
            layers.push(layer.load(&mut loader)?);
            loader.digest.end_section();
        }
        let final_norm = spec.final_norm.load(&mut loader)?;
        let rope_frequencies = loader.backend.load_vector(spec.rope_frequencies())?;
        weights.check_all_read()?;
        Ok(Self { layout, digest: loader.digest.finish(), embedding, layers, final_norm, head, rope_frequencies })
    }

    /// Runs all rows through the layers, and leaves each row's final state in the cache.
    ///
    /// `tap` is shown the residual stream as it enters each layer, with that layer's index.
    pub fn forward(
        &self,
        backend: &mut B,
        batch: &Batch,
        cache: &mut ModelCache<B>,
        activations: &mut Activations<B::Rows>,
        mut tap: impl FnMut(&mut B, usize, &B::Rows),
    ) {
        backend.begin_pass(batch, &self.rope_frequencies);
        backend.embed(&self.embedding, batch.tokens(), &mut activations.residual);
        let mut pass = Pass { backend, batch, kv_pages: &mut cache.kv_pages };
        for (index, layer) in self.layers.iter().enumerate() {
            tap(pass.backend, index, &activations.residual);
            layer.forward(&mut pass, activations);
        }
        self.final_norm.forward(backend, &activations.residual, &mut activations.normed);
        backend.store_states(&activations.normed, batch, &mut cache.final_states);
    }

    /// Makes the logits of the positions in `slots`, which this pass or any earlier one computed.
    pub fn project_logits(
        &self,
        backend: &mut B,
        cache: &ModelCache<B>,
        slots: &[usize],
        activations: &mut Activations<B::Rows>,
        logits: &mut B::Logits,
    ) {
        backend.load_states(&cache.final_states, slots, &mut activations.normed);
        backend.project_logits(&activations.normed, self.head.as_ref().unwrap_or(&self.embedding), logits);
    }
}
