//! Gated DeltaNet, a linear attention layer. It keeps a state matrix for each head instead of keys and values.

use serde_json::json;

use super::block::{Block, Identity, Output, Pass, RowCost, identity, take};
use super::linear::{Linear, LinearSpec};
use super::loader::Loader;
use super::norm::{Norm, NormKind, NormSpec};
use crate::backend::{Backend, Recurrence};
use crate::checkpoint::LoadError;
use crate::model::fingerprint::TensorRole;
use crate::tensor::{DeltaShape, Pointwise};

pub struct DeltaNetSpec {
    pub shape: DeltaShape,
    /// The name of the module that has all its tensors.
    pub module: String,
    pub epsilon: f32,
}

impl DeltaNetSpec {
    pub(super) fn identity(&self) -> Identity {
        identity([("recurrent_layers", Some(json!([self.shape.key_heads, self.shape.value_heads])))])
    }

    pub(super) fn cost(&self, hidden: usize) -> RowCost {
        RowCost {
            weights: hidden.saturating_mul(self.shape.input_width() + 2 * self.shape.value_width()),
            per_position: 0,
        }
    }

    pub(super) fn load<B: Backend>(&self, loader: &mut Loader<B>) -> Result<impl Block<B> + use<B>, LoadError> {
        let shape = self.shape;
        let name = |part: &str| format!("{}.{part}", self.module);
        let channels = shape.channels();
        let heads = shape.value_heads;
        let values = shape.value_width();
        let is_fused = loader.weights.has(&name("in_proj_qkvz.weight"));
        let inputs: &[_] = match is_fused {
            true => &[("in_proj_qkvz", channels + values), ("in_proj_ba", 2 * heads)],
            false => &[("in_proj_qkv", channels), ("in_proj_a", heads), ("in_proj_b", heads), ("in_proj_z", values)],
        };
        let input = LinearSpec {
            modules: inputs.iter().map(|&(part, outputs)| (name(part), outputs)).collect(),
            has_bias: false,
            is_transposed: false,
            is_clipped: false,
        };
        let by_channel = loader.values(&name("conv1d.weight"), &[channels, 1, shape.taps])?;
        let by_tap = (0..by_channel.len()).map(|index| by_channel[index % channels * shape.taps + index / channels]);
        let mut rates = loader.values(&name("A_log"), &[heads])?;
        // GGUF files store `-exp(A_log)` directly.
        if !loader.weights.is_gguf() {
            for rate in &mut rates {
                *rate = -libm::expf(*rate);
            }
        }
        let norm = NormSpec { module: name("norm"), epsilon: self.epsilon, kind: NormKind::Rms };
        loader.recurrent_layers += 1;
        let arrangement = match is_fused {
            true => vec![(0, 0..channels), (1, heads..2 * heads), (1, 0..heads), (0, channels..channels + values)],
            false => input.in_order(),
        };
        let first_product = loader.products.len();
        let input = input.load_arranged(loader, loader.hidden, loader.quantization, arrangement)?;
        let output = LinearSpec::new(name("out_proj"), loader.hidden).load(loader, values)?;
        if shape.has_tiled_heads && heads != shape.key_heads {
            // A GGUF file with tiled heads orders them differently from an adapter, so these matrices can't take LoRA
            // updates.
            loader.products[first_product..].iter_mut().for_each(|product| product.runs.clear());
        }
        Ok(DeltaNet {
            shape,
            recurrence: Recurrence {
                layer: loader.recurrent_layers - 1,
                convolution: loader.backend.load_vector(by_tap.collect())?,
                decay_rates: loader.backend.load_vector(rates)?,
                decay_biases: loader.vector(&name("dt_bias"), heads)?,
            },
            norm: Norm::rms(norm.load_weight(loader, TensorRole::InnerNorm, shape.value_dim)?, norm.epsilon),
            input,
            output,
        })
    }
}

struct DeltaNet<B: Backend> {
    shape: DeltaShape,
    /// This projection outputs the gated delta rule's input, followed by a gate for each value.
    input: Linear<B>,
    recurrence: Recurrence<B::Vector>,
    norm: Norm<B>,
    output: Linear<B>,
}

impl<B: Backend> Block<B> for DeltaNet<B> {
    fn forward(&self, pass: &mut Pass<B>, input: &B::Rows, scratch: &mut [B::Rows], output: Output<B::Rows>) {
        let ([projected, mixed], _) = take(scratch);
        let gates = self.shape.input_width();
        let values = self.shape.value_width();
        self.input.forward(pass, input, Output::Store(projected));
        pass.backend.gated_delta_rule(&self.recurrence, pass.batch, projected, pass.pages, mixed);
        pass.backend.rms_norm_columns(mixed, 0..values, &self.norm.weight, self.norm.epsilon);
        pass.backend.multiply_rows(mixed, projected, gates..gates + values, Pointwise::Silu);
        self.output.forward(pass, mixed, output);
    }
}
