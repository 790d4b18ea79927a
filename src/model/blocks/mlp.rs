//! A gated MLP: `down(activation(gate(x), up(x)))`.

use super::block::{Block, Identity, Output, Pass, RowCost, identity, take};
use super::linear::{Linear, LinearSpec};
use super::loader::Loader;
use super::projection::{ModuleRun, ProductLayout, Projection};
use crate::backend::Backend;
use crate::checkpoint::LoadError;
use crate::model::fingerprint::activation_name;
use crate::tensor::{Activation, Gating};

/// The names of the input projections' modules.
pub enum GateAndUp {
    Apart([String; 2]),
    /// The gate's rows come first.
    Fused(String),
}

pub struct GatedMlpSpec {
    pub intermediate: usize,
    pub activation: Activation,
    pub gate_and_up: GateAndUp,
    pub down: LinearSpec,
}

impl GatedMlpSpec {
    pub(super) fn identity(&self) -> Identity {
        identity([(
            "activation",
            (self.activation != Activation::Silu).then(|| activation_name(self.activation).into()),
        )])
    }

    pub(super) fn cost(&self, hidden: usize) -> RowCost {
        RowCost { weights: 3 * hidden * self.intermediate, per_position: 0 }
    }

    pub(super) fn load<B: Backend>(&self, loader: &mut Loader<B>) -> Result<GatedMlp<B>, LoadError> {
        let size = self.intermediate;
        let hidden = loader.hidden;
        let run = |module: &String, module_outputs| ModuleRun {
            module: module.clone(),
            module_outputs,
            rows: 0..module_outputs,
        };
        let (first, second);
        let (parts, runs) = match &self.gate_and_up {
            GateAndUp::Apart([gate, up]) => {
                first = loader.matrix(gate, size, hidden)?;
                second = loader.matrix(up, size, hidden)?;
                ([first.view(), second.view()], vec![run(gate, size), run(up, size)])
            }
            GateAndUp::Fused(both) => {
                first = loader.matrix(both, 2 * size, hidden)?;
                ([0, 1].map(|half| first.view().part(half, 2)), vec![run(both, 2 * size)])
            }
        };
        let gating = Gating { activation: self.activation, biases: None };
        let matrix = loader.backend.load_gated_matrix(parts, gating, loader.quantization)?;
        Ok(GatedMlp {
            gate_and_up: Projection::new(loader, matrix, ProductLayout { inputs: hidden, runs }),
            down: self.down.load(loader, size)?,
        })
    }
}

pub struct GatedMlp<B: Backend> {
    gate_and_up: Projection<B>,
    down: Linear<B>,
}

impl<B: Backend> Block<B> for GatedMlp<B> {
    fn forward(&self, pass: &mut Pass<B>, input: &B::Rows, scratch: &mut [B::Rows], output: Output<B::Rows>) {
        let ([gated], _) = take(scratch);
        self.gate_and_up.forward(pass.backend, pass.adapted, input, &mut Output::Store(gated));
        self.down.forward(pass, gated, output);
    }
}
