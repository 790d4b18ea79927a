//! What every mixer and feed-forward block has in common.

use crate::backend::{AdaptedRows, Backend};
use crate::tensor::Batch;

/// What the blocks of one forward pass share.
pub struct Pass<'a, B: Backend> {
    pub backend: &'a mut B,
    pub batch: &'a Batch,
    pub adapted: &'a [AdaptedRows<'a, B::Adapter>],
    pub pages: &'a mut B::Pages,
    /// Each row's own input for each layer, in a model that has those.
    pub layer_inputs: &'a B::Rows,
    /// Attention only stores the rows' keys and values, and gives no output.
    pub only_keys: bool,
}

/// Says what a block does with its result.
pub enum Output<'a, Rows> {
    AddTo(&'a mut Rows),
    Store(&'a mut Rows),
}

impl<Rows> Output<'_, Rows> {
    /// Takes a result that is already in a buffer, and may leave anything in that buffer.
    pub fn put<B: Backend<Rows = Rows>>(self, backend: &mut B, result: &mut Rows) {
        match self {
            Self::AddTo(rows) => backend.add_rows(rows, result),
            Self::Store(rows) => std::mem::swap(rows, result),
        }
    }
}

/// A block's settings that its tensors don't show, for the fingerprint.
pub type Identity = serde_json::Map<String, serde_json::Value>;

/// Keeps the settings that are given. Users store fingerprints, so a new one may show only for models that use it.
pub fn identity<const N: usize>(settings: [(&str, Option<serde_json::Value>); N]) -> Identity {
    settings.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
}

/// Splits off the buffers that a block needs itself from those that it leaves to the blocks within it.
pub fn take<const N: usize, Rows>(scratch: &mut [Rows]) -> (&mut [Rows; N], &mut [Rows]) {
    scratch.split_first_chunk_mut().expect("there are buffers for the deepest block")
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
    fn forward(&self, pass: &mut Pass<B>, input: &B::Rows, scratch: &mut [B::Rows], output: Output<B::Rows>);
}
