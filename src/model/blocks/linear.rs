//! A linear layer with an optional bias.

use std::ops::Range;

use super::block::{Output, Pass};
use super::loader::Loader;
use super::projection::{ModuleRun, ProductLayout, Projection};
use crate::backend::{AdaptedRows, Backend};
use crate::checkpoint::LoadError;
use crate::tensor::Quantization;

/// The order of a fused matrix's outputs. Each entry is a module's index and a range of that module's outputs.
pub type Arrangement = Vec<(usize, Range<usize>)>;

pub struct LinearSpec {
    /// The modules that read the same input, each with its number of outputs. They are fused into one matrix.
    pub modules: Vec<(String, usize)>,
    pub has_bias: bool,
    /// If this is true, each matrix is stored with a row for each input, as transformers' `Conv1D` has it.
    pub is_transposed: bool,
}

impl LinearSpec {
    pub fn new(module: String, outputs: usize) -> Self {
        Self { modules: vec![(module, outputs)], has_bias: false, is_transposed: false }
    }

    pub(super) fn outputs(&self) -> usize {
        self.modules.iter().map(|(_, outputs)| outputs).sum()
    }

    pub fn load<B: Backend>(&self, loader: &mut Loader<B>, inputs: usize) -> Result<Linear<B>, LoadError> {
        self.load_arranged(loader, inputs, loader.quantization, self.in_order())
    }

    pub(super) fn in_order(&self) -> Arrangement {
        self.modules.iter().map(|&(_, outputs)| 0..outputs).enumerate().collect()
    }

    /// Loads the matrix and the bias with their outputs in the order of `arrangement`.
    pub(super) fn load_arranged<B: Backend>(
        &self,
        loader: &mut Loader<B>,
        inputs: usize,
        quantization: Option<Quantization>,
        arrangement: Arrangement,
    ) -> Result<Linear<B>, LoadError> {
        let mut weights = Vec::new();
        let mut biases = Vec::new();
        for (module, outputs) in &self.modules {
            weights.push(match self.is_transposed {
                true => loader.transposed_matrix(module, *outputs, inputs)?,
                false => loader.matrix(module, *outputs, inputs)?,
            });
            if self.has_bias {
                biases.push(loader.values(&format!("{module}.bias"), &[*outputs])?);
            }
        }
        let parts = Vec::from_iter(arrangement.iter().map(|(index, rows)| weights[*index].view().slice(rows.clone())));
        let matrix = loader.backend.load_matrix(&parts, quantization)?;
        let arranged_bias = || arrangement.iter().flat_map(|(index, rows)| biases[*index][rows.clone()].to_vec());
        let bias = self.has_bias.then(|| loader.backend.load_vector(arranged_bias().collect())).transpose()?;
        let run = |(index, rows): (usize, _)| {
            let (module, module_outputs) = self.modules[index].clone();
            ModuleRun { module, module_outputs, rows }
        };
        let layout = ProductLayout { inputs, runs: arrangement.into_iter().map(run).collect() };
        Ok(Linear { projection: Projection::new(loader, matrix, layout), bias })
    }
}

pub struct Linear<B: Backend> {
    projection: Projection<B>,
    bias: Option<B::Vector>,
}

impl<B: Backend> Linear<B> {
    pub fn forward(&self, pass: &mut Pass<B>, input: &B::Rows, output: Output<B::Rows>) {
        self.forward_outside_layers(pass.backend, pass.adapted, input, output);
    }

    pub fn forward_outside_layers(
        &self,
        backend: &mut B,
        adapted: &[AdaptedRows<B::Adapter>],
        input: &B::Rows,
        mut output: Output<B::Rows>,
    ) {
        self.projection.forward(backend, adapted, input, &mut output);
        if let (Some(bias), Output::AddTo(rows) | Output::Store(rows)) = (&self.bias, output) {
            backend.add_bias(rows, bias);
        }
    }
}
