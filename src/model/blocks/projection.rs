//! A matrix that fuses one or more linear modules. A LoRA adapter may add to its output.

use std::ops::Range;

use super::block::Output;
use super::loader::Loader;
use crate::backend::{Adaptation, AdaptedRows, Backend};

/// A contiguous range of one module's outputs.
#[derive(Clone)]
pub struct ModuleRun {
    /// The module's name in transformers.
    pub module: String,
    pub module_outputs: usize,
    pub rows: Range<usize>,
}

/// Says where each module's outputs lie in a fused matrix. Loading an adapter needs to know nothing else about the
/// matrix.
#[derive(Clone)]
pub struct ProductLayout {
    pub inputs: usize,
    /// The matrix's outputs, in order. A gated matrix lists the gate's outputs and then the up projection's.
    pub runs: Vec<ModuleRun>,
}

pub struct Projection<B: Backend> {
    weights: B::Matrix,
    /// The index of this matrix's [`ProductLayout`] in the network's list.
    product: usize,
}

impl<B: Backend> Projection<B> {
    pub(super) fn new(loader: &mut Loader<B>, weights: B::Matrix, layout: ProductLayout) -> Self {
        loader.products.push(layout);
        Self { weights, product: loader.products.len() - 1 }
    }

    pub fn forward(
        &self,
        backend: &mut B,
        adapted: &[AdaptedRows<B::Adapter>],
        input: &B::Rows,
        output: &mut Output<B::Rows>,
    ) {
        let weights = &self.weights;
        let adaptation = Adaptation { groups: adapted, product: self.product };
        match (output, adapted.is_empty()) {
            (Output::AddTo(rows), true) => backend.project_onto(input, weights, rows),
            (Output::Store(rows), true) => backend.project(input, weights, rows),
            (Output::AddTo(rows), false) => backend.project_adapted(input, weights, adaptation, true, rows),
            (Output::Store(rows), false) => backend.project_adapted(input, weights, adaptation, false, rows),
        }
    }
}
