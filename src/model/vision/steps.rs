//! The operations of a tower outside its layers, most of which form its connector to the language model.

use crate::backend::{self, Backend};
use crate::checkpoint::LoadError;
use crate::model::blocks::{Linear, LinearSpec, Loader, Norm, NormSpec, Output};
use crate::tensor::Pointwise;

/// The steps that merge patches get those of each square as consecutive rows.
pub enum StepSpec {
    Norm(NormSpec),
    /// An RMSNorm without a weight.
    PlainNorm {
        epsilon: f32,
    },
    Linear(LinearSpec),
    Map(Pointwise),
    /// Subtracts the tensor `bias`, and multiplies by the tensor `scale`.
    Standardize {
        bias: &'static str,
        scale: &'static str,
    },
    /// Joins a square's patches into one row, one after another.
    Concatenate,
    /// Joins a square's patches into one row that has the first channel of all, then the second, and so on.
    Interleave,
    Average,
}

/// Maps a group of consecutive rows to one row, which it appends to its second argument.
type RowFunction = Box<dyn Fn(&[f32], &mut Vec<f32>) + Send>;

enum Step<B: Backend> {
    Norm(Norm<B>),
    Linear(Linear<B>),
    Map(Pointwise),
    /// These steps are too cheap to need kernels.
    OnHost {
        inputs: usize,
        outputs: usize,
        function: RowFunction,
    },
}

pub(super) struct Steps<B: Backend> {
    steps: Vec<Step<B>>,
    /// The width of the rows after the last step.
    pub width: usize,
}

impl<B: Backend> Steps<B> {
    /// `square` counts the patches that are merged into one row.
    pub fn load(specs: &[StepSpec], loader: &mut Loader<B>, square: usize) -> Result<Self, LoadError> {
        let mut loaded = Self { steps: Vec::new(), width: loader.hidden };
        for spec in specs {
            let width = loaded.width;
            let step = match spec {
                StepSpec::Norm(norm) => Step::Norm(norm.load_over(loader, width)?),
                StepSpec::PlainNorm { epsilon } => {
                    Step::Norm(Norm::rms(loader.backend.load_vector(vec![1.0; width])?, *epsilon))
                }
                StepSpec::Linear(linear) => {
                    loaded.width = linear.outputs();
                    Step::Linear(linear.load(loader, width)?)
                }
                StepSpec::Map(function) => Step::Map(*function),
                StepSpec::Standardize { bias, scale } => {
                    let bias = loader.values(bias, &[width])?;
                    let scale = loader.values(scale, &[width])?;
                    loaded.on_host(1, width, move |row, out| {
                        out.extend((0..width).map(|column| (row[column] - bias[column]) * scale[column]));
                    })
                }
                StepSpec::Concatenate => loaded.on_host(square, square * width, |rows, out| out.extend(rows)),
                StepSpec::Interleave => loaded.on_host(square, square * width, move |rows, out| {
                    out.extend((0..width).flat_map(|column| rows[column..].iter().step_by(width)));
                }),
                StepSpec::Average => loaded.on_host(square, width, move |rows, out| {
                    let sums = (0..width).map(|column| rows[column..].iter().step_by(width).sum::<f32>());
                    out.extend(sums.map(|sum| sum / square as f32));
                }),
            };
            loaded.steps.push(step);
        }
        Ok(loaded)
    }

    fn on_host(
        &mut self,
        rows: usize,
        outputs: usize,
        function: impl Fn(&[f32], &mut Vec<f32>) + Send + 'static,
    ) -> Step<B> {
        let inputs = rows * std::mem::replace(&mut self.width, outputs);
        Step::OnHost { inputs, outputs, function: Box::new(function) }
    }

    /// Replaces `rows` with their result.
    pub fn forward(&self, backend: &mut B, rows: &mut B::Rows, scratch: &mut B::Rows) -> backend::Result<()> {
        for step in &self.steps {
            match step {
                Step::Map(function) => backend.map_rows(rows, *function),
                Step::Norm(norm) => {
                    norm.forward(backend, rows, scratch);
                    std::mem::swap(rows, scratch);
                }
                Step::Linear(linear) => {
                    linear.forward_outside_layers(backend, &[], rows, Output::Store(scratch));
                    std::mem::swap(rows, scratch);
                }
                Step::OnHost { inputs, outputs, function } => {
                    let mut values = Vec::new();
                    for group in backend.stage_rows(rows)?.chunks_exact(*inputs) {
                        function(group, &mut values);
                    }
                    backend.upload_rows(&values, *outputs, rows);
                }
            }
        }
        Ok(())
    }
}
