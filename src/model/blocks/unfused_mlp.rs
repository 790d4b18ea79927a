//! A gated MLP whose gate and up projection are matrices of their own. It takes any activation, and clipped linear
//! layers, which the fused one can't.

use super::block::{Block, Identity, Output, Pass, RowCost, identity, take};
use super::linear::{Linear, LinearSpec};
use super::loader::Loader;
use crate::backend::Backend;
use crate::checkpoint::LoadError;
use crate::model::fingerprint::function_name;
use crate::tensor::Pointwise;

pub struct UnfusedMlpSpec {
    pub gate: LinearSpec,
    pub up: LinearSpec,
    pub activation: Pointwise,
    pub down: LinearSpec,
}

impl UnfusedMlpSpec {
    pub(super) fn identity(&self) -> Identity {
        identity([("unfused_activation", Some(function_name(self.activation).into()))])
    }

    pub(super) fn cost(&self, hidden: usize) -> RowCost {
        RowCost { weights: 3 * hidden * self.up.outputs(), per_position: 0 }
    }

    pub(super) fn load<B: Backend>(&self, loader: &mut Loader<B>) -> Result<UnfusedMlp<B>, LoadError> {
        let intermediate = self.up.outputs();
        Ok(UnfusedMlp {
            gate: self.gate.load(loader, loader.hidden)?,
            up: self.up.load(loader, loader.hidden)?,
            intermediate,
            activation: self.activation,
            down: self.down.load(loader, intermediate)?,
        })
    }
}

pub struct UnfusedMlp<B: Backend> {
    gate: Linear<B>,
    up: Linear<B>,
    intermediate: usize,
    activation: Pointwise,
    down: Linear<B>,
}

impl<B: Backend> Block<B> for UnfusedMlp<B> {
    fn forward(&self, pass: &mut Pass<B>, input: &B::Rows, scratch: &mut [B::Rows], output: Output<B::Rows>) {
        let ([gate, gated], _) = take(scratch);
        self.gate.forward(pass, input, Output::Store(gate));
        self.up.forward(pass, input, Output::Store(gated));
        pass.backend.multiply_rows(gated, gate, 0..self.intermediate, self.activation);
        self.down.forward(pass, gated, output);
    }
}
