//! The ops that a device must provide for a model to run on it.

mod any;
mod cpu;
mod cuda;
#[cfg(test)]
pub mod faulty;
mod settings;
mod staging;

use std::ops::Range;
use std::time::Duration;

pub use any::AnyBackend;
pub use cpu::{CpuBackend, Divergence, DivergenceScratch, HostLogits, InstructionSet, Isa, agrees_with_portable};
pub use cuda::{CudaBackend, CudaKernels};
pub use settings::{Adaptation, AdaptedRows, AttentionOp, Expert, Experts, Recurrence, RopeTable, RowFilter};

use crate::sampling::{PromptRow, RowError, RowLayout, SampleTimes, Verification};
use crate::tensor::{Batch, Gating, LowRank, PageFormat, PageId, Pointwise, Quantization, StoredTensor};

/// Describes the KV cache in an allocation error.
const CACHE_MEMORY: &str = "the KV cache (lower --kv-cache-tokens)";

#[derive(Debug, thiserror::Error)]
pub enum BackendError {
    #[error("could not allocate {what}: {source}")]
    Allocation { what: &'static str, source: std::io::Error },
    #[error("{0}")]
    Device(String),
    #[error(transparent)]
    Rows(#[from] RowError),
}

pub type Result<T> = std::result::Result<T, BackendError>;

/// Statistics on the transfers between the host and a device that has its own memory.
#[derive(Clone, Copy, Default)]
pub struct DeviceTraffic {
    pub bytes_to_device: usize,
    pub bytes_to_host: usize,
    pub graph_replays: usize,
    /// The time for which the device had no work, as far as the host can tell.
    pub idle: Duration,
}

/// An op that only some models need, and that a device may lack.
pub enum OptionalOp {
    /// [`Backend::layer_norm`], and [`Pointwise::ErfGelu`], which only models with that norm use.
    LayerNorm,
    /// [`Backend::scale_columns`], which the model needs for its queries from this position on.
    ScaleColumns { from_position: usize },
    /// All that a vision tower and its features need: the ops above, [`Backend::upload_rows`],
    /// [`Backend::replace_rows`], [`Pointwise::Clamp`], and any `RopeLayout`.
    Images,
}

/// Limits on how much of a device's memory the engine may use.
#[derive(Clone, Copy)]
pub struct Sizing {
    /// By default, the KV cache may take this fraction of the memory that is left after the weights.
    pub cache_share: f64,
    /// Prompt rows go through the LM head in tiles. A tile has at most this many bytes of logits, and this many rows.
    pub prompt_tile_bytes: usize,
    pub prompt_tile_rows: usize,
}

/// The ops of one kind of device. They must be batch-invariant: no row's result may depend on the other rows of its
/// batch. Outputs are written to reused buffers that only ever grow.
///
/// A back end may queue the ops of a pass and run them later, so they return nothing. [`Self::sample`], [`Self::score`]
/// and [`Self::stage`] wait for the pass, and fail if any of its ops failed.
pub trait Backend: Sized + Send + 'static {
    type Matrix: Send;
    type Vector: Send;
    /// A layer's experts.
    type Experts: Send;
    /// A LoRA adapter's updates to all of a network's linear layers.
    type Adapter: Send + Sync + 'static;
    /// Rows of activations.
    type Rows: Default + Send;
    /// Rows of logits, wherever the device keeps them.
    type Logits: Default + Send;
    /// The memory of the cache's pages.
    type Pages: Send;

    /// Any change that alters a token or a bit of a logprob on this kind of device must increment this version.
    const NUMERICS_VERSION: u32;
    const SIZING: Sizing;

    /// Returns the kind of device for the fingerprint, since results are bit-identical only within one kind.
    fn kind(&self) -> String;
    /// Returns the traffic since the last call.
    fn take_traffic(&mut self) -> DeviceTraffic {
        DeviceTraffic::default()
    }

    /// Forgets the traffic so far, and the time for which the device is now waiting.
    fn discard_traffic(&mut self) {}
    /// Returns the bytes that weights and cache together may take.
    fn memory_limit(&self) -> usize;
    /// Returns the bytes that are currently free for more weights.
    fn free_memory(&self) -> usize;
    /// Opens a second back end on the same device. It can load weights for this back end while this one keeps running.
    fn sibling(&self) -> Result<Self>;
    /// Returns an error if the device has no kernels for these head shapes. It is called before weights are downloaded.
    fn check_format(&self, _: &PageFormat) -> Result<()> {
        Ok(())
    }
    /// Returns an error if the device lacks this op, which must then never be called.
    fn check_op(&self, _: OptionalOp) -> Result<()> {
        Ok(())
    }
    /// Loads a fused matrix whose outputs are the rows of `parts`, concatenated.
    fn load_matrix(&mut self, parts: &[StoredTensor], quantization: Option<Quantization>) -> Result<Self::Matrix>;
    /// Loads a fused gate and up projection, whose output is the gated activation of the two.
    fn load_gated_matrix(
        &mut self,
        gate_and_up: [StoredTensor; 2],
        gating: Gating,
        quantization: Option<Quantization>,
    ) -> Result<Self::Matrix>;
    fn load_vector(&mut self, values: Vec<f32>) -> Result<Self::Vector>;
    fn load_experts(&mut self, experts: Experts<Self::Matrix, Self::Vector>) -> Result<Self::Experts>;
    /// `updates` has an entry for each of the network's linear layers.
    fn load_adapter(&mut self, updates: Vec<Option<LowRank>>) -> Result<Self::Adapter>;
    /// Makes the loaded weights visible to sibling back ends. The loader also drops its references to their memory, so
    /// that the memory is freed when the weights are dropped.
    fn finish_loading(&mut self) -> Result<()>;
    fn new_pages(&mut self, format: &PageFormat, count: usize) -> Result<Self::Pages>;
    /// Copies one page's keys and values. `table` is the index of a sliding-window table, or `None` for the main table,
    /// whose final hidden states are copied too.
    fn copy_page(&mut self, pages: &mut Self::Pages, table: Option<usize>, from: PageId, to: PageId);

    /// Prepares what all layers of a pass share.
    fn begin_pass(&mut self, batch: &Batch, ropes: &[RopeTable<Self::Vector>]);
    fn embed(&mut self, table: &Self::Matrix, tokens: &[u32], out: &mut Self::Rows);
    fn upload_rows(&mut self, values: &[f32], width: usize, out: &mut Self::Rows);
    /// Overwrites the rows at `indices` with `values`, which has one row after another.
    fn replace_rows(&mut self, rows: &mut Self::Rows, indices: &[usize], values: &[f32]);
    fn rms_norm(&mut self, input: &Self::Rows, weight: &Self::Vector, epsilon: f32, out: &mut Self::Rows);
    fn layer_norm(
        &mut self,
        input: &Self::Rows,
        weight: &Self::Vector,
        bias: &Self::Vector,
        epsilon: f32,
        out: &mut Self::Rows,
    );
    /// Normalizes a range of each row's columns in place. Each run of columns as long as `weight` is normalized
    /// separately.
    fn rms_norm_columns(&mut self, rows: &mut Self::Rows, columns: Range<usize>, weight: &Self::Vector, epsilon: f32);
    fn project(&mut self, input: &Self::Rows, weights: &Self::Matrix, out: &mut Self::Rows);
    /// Adds the projection to `residual`.
    fn project_onto(&mut self, input: &Self::Rows, weights: &Self::Matrix, residual: &mut Self::Rows);
    /// Like [`Self::project`], or like [`Self::project_onto`] if `accumulates` is set, but also adds each row's LoRA
    /// update before any activation. A row without an adapter gets the same bits as from those two methods.
    fn project_adapted(
        &mut self,
        input: &Self::Rows,
        weights: &Self::Matrix,
        adaptation: Adaptation<Self::Adapter>,
        accumulates: bool,
        out: &mut Self::Rows,
    );
    fn add_bias(&mut self, rows: &mut Self::Rows, bias: &Self::Vector);
    fn add_rows(&mut self, rows: &mut Self::Rows, addend: &Self::Rows);
    fn map_rows(&mut self, rows: &mut Self::Rows, function: Pointwise);
    /// Multiplies each row elementwise by `function` of `columns` in the same row of `factors`. The range is either as
    /// wide as the row, or a single column that is broadcast.
    fn multiply_rows(
        &mut self,
        rows: &mut Self::Rows,
        factors: &Self::Rows,
        columns: Range<usize>,
        function: Pointwise,
    );
    /// Multiplies a range of each row's columns by that row's factor.
    fn scale_columns(&mut self, rows: &mut Self::Rows, columns: Range<usize>, factors: &[f32]);
    /// Sets the width of `out` to `width`, and copies `part` into its columns starting at `first`. The other columns
    /// keep their contents.
    fn place_columns(&mut self, part: &Self::Rows, first: usize, width: usize, out: &mut Self::Rows);
    /// Gathers `rows` from `input`. A pass may call this for several inputs, but must pass the same `rows` each time.
    fn select_rows(&mut self, input: &Self::Rows, rows: &[usize], out: &mut Self::Rows);
    fn filter_rows(
        &mut self,
        filter: RowFilter<Self::Vector>,
        offsets: &Self::Rows,
        input: &Self::Rows,
        out: &mut Self::Rows,
    );
    /// Routes each row to the experts with its highest `scores`, and sums their weighted results.
    fn mix_experts(&mut self, experts: &Self::Experts, scores: &Self::Rows, input: &Self::Rows, out: &mut Self::Rows);
    /// Runs each sequence's rows through its recurrent state. A row of `projected` begins with the layer's input.
    fn gated_delta_rule(
        &mut self,
        recurrence: &Recurrence<Self::Vector>,
        batch: &Batch,
        projected: &Self::Rows,
        pages: &mut Self::Pages,
        out: &mut Self::Rows,
    );
    /// Applies RoPE to `qkv`, stores its keys and values in the cache, and computes each row's attention over its
    /// sequence.
    fn attend(
        &mut self,
        op: AttentionOp<Self::Vector>,
        batch: &Batch,
        qkv: &mut Self::Rows,
        pages: &mut Self::Pages,
        out: &mut Self::Rows,
    );
    /// Stores each row's final hidden state in that row's cache slot.
    fn store_states(&mut self, rows: &Self::Rows, batch: &Batch, pages: &mut Self::Pages);
    fn load_states(&mut self, pages: &Self::Pages, slots: &[usize], out: &mut Self::Rows);
    /// Ends the pass, waits for it, and returns `rows` on the host, one after another.
    fn stage_rows<'a>(&'a mut self, rows: &'a Self::Rows) -> Result<&'a [f32]>;
    /// Applies the LM head and ends the pass. It sends the pass to the device without waiting for it.
    fn project_logits(
        &mut self,
        input: &Self::Rows,
        head: &Self::Matrix,
        last: Option<Pointwise>,
        out: &mut Self::Logits,
    );
    /// Ends a pass like [`Self::project_logits`], for rows that are already logits. `columns` maps each token id to its
    /// column in `input`, or to -1 if the token is impossible.
    fn spread_logits(&mut self, input: &Self::Rows, columns: Option<&Self::Vector>, out: &mut Self::Logits);
    /// Ends a pass that makes no logits.
    fn end_pass(&mut self) {}

    /// Samples tokens and computes their logprobs on the device. The returned times exclude the wait for the pass.
    fn sample(
        &mut self,
        logits: &Self::Logits,
        layout: RowLayout,
        sequences: &mut [Verification],
    ) -> Result<SampleTimes>;
    /// Waits for the last pass, and returns its routed experts, as `[layer with experts][row][choice]`.
    fn routed_experts(&mut self) -> Result<&[u32]>;
    /// Computes prompt logprobs on the device. The returned time excludes the wait for the pass.
    fn score(&mut self, logits: &Self::Logits, layout: RowLayout, rows: &mut [PromptRow]) -> Result<Duration>;
    /// Makes whole rows of logits readable on the host, which no other method does. They are read in place if the
    /// device shares the host's memory, and copied otherwise.
    fn stage<'a>(&'a mut self, logits: &'a Self::Logits, layout: RowLayout) -> Result<HostLogits<'a>>;
}
