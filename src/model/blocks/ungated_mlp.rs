//! An MLP without a gate: `down(activation(up(x)))`.

use super::block::{Block, Identity, Output, Pass, RowCost, identity, take};
use super::linear::{Linear, LinearSpec};
use super::loader::Loader;
use crate::backend::Backend;
use crate::checkpoint::LoadError;
use crate::model::fingerprint::function_name;
use crate::tensor::Pointwise;

pub struct UngatedMlpSpec {
    pub up: LinearSpec,
    pub activation: Pointwise,
    pub down: LinearSpec,
}

impl UngatedMlpSpec {
    pub(super) fn identity(&self) -> Identity {
        identity([("ungated_activation", Some(function_name(self.activation).into()))])
    }

    pub(super) fn cost(&self, hidden: usize) -> RowCost {
        RowCost { weights: 2 * hidden * self.up.outputs(), per_position: 0 }
    }

    pub(super) fn load<B: Backend>(&self, loader: &mut Loader<B>) -> Result<UngatedMlp<B>, LoadError> {
        let up = self.up.load(loader, loader.hidden)?;
        Ok(UngatedMlp { up, activation: self.activation, down: self.down.load(loader, self.up.outputs())? })
    }
}

pub struct UngatedMlp<B: Backend> {
    up: Linear<B>,
    activation: Pointwise,
    down: Linear<B>,
}

impl<B: Backend> Block<B> for UngatedMlp<B> {
    fn forward(&self, pass: &mut Pass<B>, input: &B::Rows, scratch: &mut [B::Rows], output: Output<B::Rows>) {
        let ([activated], _) = take(scratch);
        self.up.forward(pass, input, Output::Store(activated));
        pass.backend.map_rows(activated, self.activation);
        self.down.forward(pass, activated, output);
    }
}
