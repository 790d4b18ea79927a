//! The interface that all token mixers (attention and Gated DeltaNet) and feed-forward blocks share.

use crate::backend::{AdaptedRows, Backend};
use crate::tensor::Batch;

/// What the blocks of one forward pass share.
pub struct Pass<'a, B: Backend> {
    pub backend: &'a mut B,
    pub batch: &'a Batch,
    pub adapted: &'a [AdaptedRows<'a, B::Adapter>],
    pub pages: &'a mut B::Pages,
    /// Each row's per-layer embeddings, if the model has them.
    pub layer_inputs: &'a B::Rows,
    pub stage: Stage,
}

/// The part of attention that a pass runs. Rows that attend to later rows can go through a layer in several passes, if
/// the keys of all of them are stored first.
#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Whole,
    /// Attention only stores the rows' keys and values, and leaves their queries in the first scratch buffer.
    Keys,
    /// Attention goes on from the queries in the first scratch buffer.
    Queries,
}

/// Says what a block does with its result.
pub enum Output<'a, Rows> {
    AddTo(&'a mut Rows),
    Store(&'a mut Rows),
}

impl<Rows> Output<'_, Rows> {
    /// Delivers a result that is already in a buffer. The buffer's contents are unspecified afterwards.
    pub fn put<B: Backend<Rows = Rows>>(self, backend: &mut B, result: &mut Rows) {
        match self {
            Self::AddTo(rows) => backend.add_rows(rows, result),
            Self::Store(rows) => std::mem::swap(rows, result),
        }
    }
}

/// The settings of a block that the fingerprint must hash because its tensors don't reveal them.
pub type Identity = serde_json::Map<String, serde_json::Value>;

/// Collects the settings that aren't `None`. Users store fingerprints, so a new setting must be `None` for every model
/// that doesn't use it.
pub fn identity<const N: usize>(settings: [(&str, Option<serde_json::Value>); N]) -> Identity {
    settings.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
}

/// Splits `scratch` into the `N` buffers that a block uses itself, and the rest, which its nested blocks may use.
pub fn take<const N: usize, Rows>(scratch: &mut [Rows]) -> (&mut [Rows; N], &mut [Rows]) {
    scratch.split_first_chunk_mut().expect("there are buffers for the deepest block")
}

/// Counts the multiply-adds that a block spends on one row.
#[derive(Clone, Copy)]
pub struct RowCost {
    pub weights: usize,
    /// The additional multiply-adds for each earlier position in the row's sequence.
    pub per_position: usize,
}

pub trait Block<B: Backend>: Send {
    /// `input` and `output` have the width of the residual stream. `scratch` holds nothing between calls,
    /// except as [`Stage`] says.
    fn forward(&self, pass: &mut Pass<B>, input: &B::Rows, scratch: &mut [B::Rows], output: Output<B::Rows>);
}
