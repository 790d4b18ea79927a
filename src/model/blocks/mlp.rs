//! A gated MLP: `down(silu(gate(x)) * up(x))`.

use super::block::{Block, Output, Pass, RowCost};
use super::linear::{Linear, LinearSpec};
use super::loader::Loader;
use crate::backend::Backend;
use crate::checkpoint::LoadError;

pub struct GatedMlpSpec {
    pub intermediate: usize,
    /// The names of the gate's and the up projection's modules.
    pub gate: String,
    pub up: String,
    pub down: LinearSpec,
}

impl GatedMlpSpec {
    pub(super) fn cost(&self, hidden: usize) -> RowCost {
        RowCost { weights: 3 * hidden * self.intermediate, per_position: 0 }
    }

    pub(super) fn load<B: Backend>(&self, loader: &mut Loader<B>) -> Result<impl Block<B> + use<B>, LoadError> {
        let gate = loader.matrix(&self.gate, self.intermediate, loader.hidden)?;
        let up = loader.matrix(&self.up, self.intermediate, loader.hidden)?;
        Ok(GatedMlp {
            gate_and_up: loader.backend.load_gated_matrix(gate, up, loader.quantization)?,
            down: self.down.load(loader, self.intermediate)?,
        })
    }
}

struct GatedMlp<B: Backend> {
    gate_and_up: B::Matrix,
    down: Linear<B>,
}

impl<B: Backend> Block<B> for GatedMlp<B> {
    fn forward(&self, pass: &mut Pass<B>, input: &B::Rows, [_, gated]: &mut [B::Rows; 2], output: Output<B::Rows>) {
        pass.backend.project(input, &self.gate_and_up, gated);
        self.down.forward(pass.backend, gated, output);
    }
}
