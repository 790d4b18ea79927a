//! Per-layer embeddings, as in Gemma 4. Each token has a small extra input for each layer, which a gate adds to the
//! residual stream.

use std::ops::Range;

use super::block::{Block, Output, Pass, take};
use super::linear::{Linear, LinearSpec};
use super::loader::Loader;
use super::norm::{Norm, NormSpec};
use crate::backend::{AdaptedRows, Backend};
use crate::checkpoint::LoadError;
use crate::tensor::Batch;
use crate::tensor::Pointwise::{Gelu, Scale};

pub struct LayerInputsSpec {
    pub layers: usize,
    /// The width of one layer's input.
    pub width: usize,
    /// The name of the per-layer embedding's tensor.
    pub table: String,
    /// The name of the module that projects the main embedding to the per-layer inputs.
    pub projection: String,
    pub norm: NormSpec,
    /// The rows of an image look this token up in the per-layer embedding.
    pub image_token: u32,
}

impl LayerInputsSpec {
    pub fn load<B: Backend>(&self, loader: &mut Loader<B>, tokens: usize) -> Result<LayerInputs<B>, LoadError> {
        let all = self.layers * self.width;
        Ok(LayerInputs {
            table: loader.table(&self.table, tokens, all)?,
            table_scale: (self.width as f32).sqrt(),
            projection: LinearSpec::new(self.projection.clone(), all).load(loader, loader.hidden)?,
            projection_scale: 1.0 / (loader.hidden as f32).sqrt(),
            norm: self.norm.load_over(loader, self.width)?,
            all,
            image_token: self.image_token,
        })
    }
}

pub struct LayerInputs<B: Backend> {
    table: B::Matrix,
    table_scale: f32,
    projection: Linear<B>,
    projection_scale: f32,
    norm: Norm<B>,
    all: usize,
    image_token: u32,
}

impl<B: Backend> LayerInputs<B> {
    /// Writes the inputs of all layers, concatenated, to each row of `out`.
    pub fn forward(
        &self,
        backend: &mut B,
        adapted: &[AdaptedRows<B::Adapter>],
        batch: &Batch,
        embedded: &B::Rows,
        scratch: &mut B::Rows,
        out: &mut B::Rows,
    ) {
        self.projection.forward_outside_layers(backend, adapted, embedded, Output::Store(out));
        backend.map_rows(out, Scale(self.projection_scale));
        self.norm.in_place(backend, out, 0..self.all);
        let mut tokens = batch.tokens().to_vec();
        for &row in batch.images().0 {
            tokens[row] = self.image_token;
        }
        backend.embed(&self.table, &tokens, scratch);
        backend.map_rows(scratch, Scale(self.table_scale));
        backend.add_rows(out, scratch);
        backend.map_rows(out, Scale(std::f32::consts::FRAC_1_SQRT_2));
    }
}

/// `projection(gelu(gate(x)) * input)`.
pub struct LayerInputGateSpec {
    /// The columns of this layer's input within the concatenated inputs of all layers.
    pub columns: Range<usize>,
    pub gate: LinearSpec,
    pub projection: LinearSpec,
}

impl LayerInputGateSpec {
    pub(super) fn load<B: Backend>(&self, loader: &mut Loader<B>) -> Result<impl Block<B> + use<B>, LoadError> {
        Ok(LayerInputGate {
            columns: self.columns.clone(),
            gate: self.gate.load(loader, loader.hidden)?,
            projection: self.projection.load(loader, self.columns.len())?,
        })
    }
}

struct LayerInputGate<B: Backend> {
    columns: Range<usize>,
    gate: Linear<B>,
    projection: Linear<B>,
}

impl<B: Backend> Block<B> for LayerInputGate<B> {
    fn forward(&self, pass: &mut Pass<B>, input: &B::Rows, scratch: &mut [B::Rows], output: Output<B::Rows>) {
        let ([gated], _) = take(scratch);
        self.gate.forward(pass, input, Output::Store(gated));
        pass.backend.map_rows(gated, Gelu);
        pass.backend.multiply_rows(gated, pass.layer_inputs, self.columns.clone(), Scale(1.0));
        self.projection.forward(pass, gated, output);
    }
}
