//! What every mixer and feed-forward block has in common.

use crate::backend::Backend;
use crate::tensor::Batch;

/// What the blocks of one forward pass share.
pub struct Pass<'a, B: Backend> {
    pub backend: &'a mut B,
    pub batch: &'a Batch,
    /// Indexed by the group of attention layers.
    pub kv_pages: &'a mut [B::KvPages],
}

/// Says what a block does with its result.
pub enum Output<'a, Rows> {
    AddTo(&'a mut Rows),
    Store(&'a mut Rows),
}

/// Counts the multiply-adds that a block spends on one row.
#[derive(Clone, Copy)]
pub struct RowCost {
    pub weights: usize,
    /// These come on top for each earlier position of the row's sequence.
    pub per_position: usize,
}

pub trait Block<B: Backend>: Send {
    /// `input` and `output` have the width of the residual stream. `scratch` holds nothing between calls.
    fn forward(&self, pass: &mut Pass<B>, input: &B::Rows, scratch: &mut [B::Rows; 2], output: Output<B::Rows>);
}
