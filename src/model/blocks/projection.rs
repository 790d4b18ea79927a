//! A matrix of one or more linear modules, to whose product an adapter may add.

use std::ops::Range;

use super::block::Output;
use super::loader::Loader;
use crate::backend::{Adaptation, AdaptedRows, Backend};

/// A run of one module's outputs.
#[derive(Clone)]
pub struct ModuleRun {
    /// The module's name in transformers.
    pub module: String,
    pub module_outputs: usize,
    pub rows: Range<usize>,
}

/// Says where the modules are in a matrix, which is all that loading an adapter needs to know of it.
#[derive(Clone)]
pub struct ProductLayout {
    pub inputs: usize,
    /// The product's outputs are these, one after another. Those of a gated matrix are the gate's and then the up
    /// projection's.
    pub runs: Vec<ModuleRun>,
}

pub struct Projection<B: Backend> {
    weights: B::Matrix,
    /// The index of its layout among the network's.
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
