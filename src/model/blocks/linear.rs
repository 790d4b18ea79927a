//! A linear layer with an optional bias.

use std::ops::Range;

use super::block::{Output, Pass};
use super::loader::Loader;
use super::projection::{ModuleRun, ProductLayout, Projection};
use crate::backend::{AdaptedRows, Backend};
use crate::checkpoint::LoadError;
use crate::tensor::{Pointwise, Quantization};

/// The order of a fused matrix's outputs. Each entry is a module's index and a range of that module's outputs.
pub type Arrangement = Vec<(usize, Range<usize>)>;

pub struct LinearSpec {
    /// The modules that read the same input, each with its number of outputs. They are fused into one matrix.
    pub modules: Vec<(String, usize)>,
    pub has_bias: bool,
    /// If this is true, each matrix is stored with a row for each input, as transformers' `Conv1D` has it.
    pub is_transposed: bool,
    /// If this is true, each module clamps its input and its output to bounds that are stored with it.
    pub is_clipped: bool,
}

impl LinearSpec {
    pub fn new(module: String, outputs: usize) -> Self {
        Self { modules: vec![(module, outputs)], has_bias: false, is_transposed: false, is_clipped: false }
    }

    pub fn outputs(&self) -> usize {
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
        if self.is_clipped {
            assert_eq!(arrangement, self.in_order(), "clipped modules aren't fused");
            let load = |(module, outputs): &(String, usize)| self.load_clipped(loader, module, *outputs, inputs);
            return Ok(Linear::Clipped(self.modules.iter().map(load).collect::<Result<_, _>>()?));
        }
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
        Ok(Linear::Fused { projection: Projection::new(loader, matrix, layout), bias })
    }

    fn load_clipped<B: Backend>(
        &self,
        loader: &mut Loader<B>,
        module: &str,
        outputs: usize,
        inputs: usize,
    ) -> Result<ClippedModule<B>, LoadError> {
        let mut clamp = |side: &str| {
            let low = loader.values(&format!("{module}.{side}_min"), &[])?[0];
            let high = loader.values(&format!("{module}.{side}_max"), &[])?[0];
            Ok::<_, LoadError>(Pointwise::Clamp { low, high })
        };
        let clamps = [clamp("input")?, clamp("output")?];
        let alone = Self { modules: vec![(module.to_owned(), outputs)], is_clipped: false, ..*self };
        Ok(ClippedModule { linear: alone.load(loader, inputs)?, inputs, outputs, clamps })
    }
}

pub enum Linear<B: Backend> {
    Fused { projection: Projection<B>, bias: Option<B::Vector> },
    Clipped(Vec<ClippedModule<B>>),
}

pub struct ClippedModule<B: Backend> {
    linear: Linear<B>,
    inputs: usize,
    outputs: usize,
    /// The clamp of the input, and that of the output.
    clamps: [Pointwise; 2],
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
        match self {
            Self::Fused { projection, bias } => {
                projection.forward(backend, adapted, input, &mut output);
                if let (Some(bias), Output::AddTo(rows) | Output::Store(rows)) = (bias, output) {
                    backend.add_bias(rows, bias);
                }
            }
            Self::Clipped(modules) => {
                let [mut clamped, mut part, mut joined]: [B::Rows; 3] = Default::default();
                let width = modules.iter().map(|module| module.outputs).sum();
                let mut first = 0;
                for module in modules {
                    backend.place_columns(input, 0, module.inputs, &mut clamped);
                    backend.map_rows(&mut clamped, module.clamps[0]);
                    module.linear.forward_outside_layers(backend, adapted, &clamped, Output::Store(&mut part));
                    backend.map_rows(&mut part, module.clamps[1]);
                    backend.place_columns(&part, first, width, &mut joined);
                    first += module.outputs;
                }
                output.put(backend, &mut joined);
            }
        }
    }
}
