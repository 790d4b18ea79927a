//! A projection, perhaps with a bias.

use super::block::Output;
use super::loader::Loader;
use crate::backend::Backend;
use crate::checkpoint::LoadError;
use crate::tensor::{HeldTensor, Quantization, StoredTensor};

pub struct LinearSpec {
    /// Modules that read the same input, each with its count of outputs. They run as one matrix.
    pub modules: Vec<(String, usize)>,
    pub has_bias: bool,
}

impl LinearSpec {
    pub fn new(module: String, outputs: usize) -> Self {
        Self { modules: vec![(module, outputs)], has_bias: false }
    }

    pub(super) fn load<B: Backend>(&self, loader: &mut Loader<B>, inputs: usize) -> Result<Linear<B>, LoadError> {
        self.load_arranged(loader, inputs, loader.quantization, |modules| modules)
    }

    /// `arrange` turns the modules' matrices into the parts of the one that runs. A bias keeps its order.
    pub(super) fn load_arranged<B: Backend>(
        &self,
        loader: &mut Loader<B>,
        inputs: usize,
        quantization: Option<Quantization>,
        arrange: impl for<'t> FnOnce(Vec<StoredTensor<'t>>) -> Vec<StoredTensor<'t>>,
    ) -> Result<Linear<B>, LoadError> {
        let (mut weights, mut biases) = (Vec::new(), Vec::new());
        for (module, outputs) in &self.modules {
            weights.push(loader.matrix(module, *outputs, inputs)?);
            if self.has_bias {
                biases.extend(loader.values(&format!("{module}.bias"), &[*outputs])?);
            }
        }
        Ok(Linear {
            weights: loader
                .backend
                .load_matrix(&arrange(weights.iter().map(HeldTensor::view).collect()), quantization)?,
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
