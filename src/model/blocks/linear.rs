//! A projection, perhaps with a bias.

use super::block::Output;
use super::loader::Loader;
use crate::backend::Backend;
use crate::checkpoint::LoadError;
use crate::model::digest::TensorRole;

pub struct LinearSpec {
    /// Modules that read the same input, each with its count of outputs. They run as one matrix.
    pub modules: Vec<(String, usize)>,
    pub has_bias: bool,
}

impl LinearSpec {
    pub(super) fn load<B: Backend>(&self, loader: &mut Loader<B>, inputs: usize) -> Result<Linear<B>, LoadError> {
        let (mut weights, mut biases) = (Vec::new(), Vec::new());
        for (module, outputs) in &self.modules {
            weights.push(loader.matrix(module, *outputs, inputs)?);
            if self.has_bias {
                biases.extend(loader.tensor(TensorRole::Bias, &format!("{module}.bias"), &[*outputs])?.values());
            }
        }
        Ok(Linear {
            weights: loader.backend.load_matrix(&weights, loader.quantization)?,
            bias: self.has_bias.then(|| loader.backend.load_vector(biases)).transpose()?,
        })
    }
}

pub struct Linear<B: Backend> {
    weights: B::Matrix,
    bias: Option<B::Vector>,
}

impl<B: Backend> Linear<B> {
    pub fn forward(&self, backend: &mut B, input: &B::Rows, mut output: Output<B::Rows>) {
        match &mut output {
            Output::AddTo(rows) => backend.project_onto(input, &self.weights, rows),
            Output::Store(rows) => backend.project(input, &self.weights, rows),
        }
        if let (Some(bias), Output::AddTo(rows) | Output::Store(rows)) = (&self.bias, output) {
            backend.add_bias(rows, bias);
        }
    }
}
