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

/// Names the cache in an allocation error.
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

/// Counts what passed between the host and a device that has its own memory.
#[derive(Clone, Copy, Default)]
pub struct DeviceTraffic {
    pub bytes_to_device: usize,
    pub bytes_to_host: usize,
    pub graph_replays: usize,
    /// The time for which the device had no work, as far as the host can tell.
    pub idle: Duration,
}

/// How freely the engine may use a device's memory.
#[derive(Clone, Copy)]
pub struct Sizing {
    /// By default the cache may take this share of the memory that the weights leave.
    pub cache_share: f64,
    /// Prompt rows go through the output head in tiles, which these limits bound in bytes of logits and in rows.
    pub prompt_tile_bytes: usize,
    pub prompt_tile_rows: usize,
}

/// No row's result may depend on the other rows of its batch. Outputs are reused buffers that only ever grow.
///
/// The ops of a pass may only be queued, so they return nothing. [`Self::sample`], [`Self::score`] and [`Self::stage`]
/// wait for the pass, and fail if any of its ops did.
pub trait Backend: Sized + Send + 'static {
    type Matrix: Send;
    type Vector: Send;
    /// A layer's experts.
    type Experts: Send;
    /// An adapter's updates to all of a network's products.
    type Adapter: Send + Sync + 'static;
    /// Rows of activations.
    type Rows: Default + Send;
    /// Rows of logits, wherever the device keeps them.
    type Logits: Default + Send;
    /// The memory of the cache's pages.
    type Pages: Send;

    /// Any change that alters a token or a bit of a logprob on this kind of device must raise this.
    const NUMERICS_VERSION: u32;
    const SIZING: Sizing;

    /// Names the kind of device in the fingerprint, since bits agree only within one kind.
    fn kind(&self) -> String;
    /// Returns the traffic since the last call.
    fn take_traffic(&mut self) -> DeviceTraffic {
        DeviceTraffic::default()
    }
    /// Returns the bytes that weights and cache together may take.
    fn memory_limit(&self) -> usize;
    /// Returns the bytes that further weights could take now.
    fn free_memory(&self) -> usize;
    /// Opens a second back end on the same device, which can load weights for this one while it runs.
    fn sibling(&self) -> Result<Self>;
    /// Refuses heads that the device has no kernels for, before any weights are downloaded.
    fn check_format(&self, _: &PageFormat) -> Result<()> {
        Ok(())
    }
    /// Loads a matrix whose outputs are the rows of `parts`, one after another.
    fn load_matrix(&mut self, parts: &[StoredTensor], quantization: Option<Quantization>) -> Result<Self::Matrix>;
    /// Loads a matrix that projects to the activation of `gate` and `up`.
    fn load_gated_matrix(
        &mut self,
        gate_and_up: [StoredTensor; 2],
        gating: Gating,
        quantization: Option<Quantization>,
    ) -> Result<Self::Matrix>;
    fn load_vector(&mut self, values: Vec<f32>) -> Result<Self::Vector>;
    fn load_experts(&mut self, experts: Experts<Self::Matrix, Self::Vector>) -> Result<Self::Experts>;
    /// `updates` has an entry for each of the network's products.
    fn load_adapter(&mut self, updates: Vec<Option<LowRank>>) -> Result<Self::Adapter>;
    /// Makes what was loaded visible to siblings, and lets go of its memory, which is then freed with the weights.
    fn finish_loading(&mut self) -> Result<()>;
    fn new_pages(&mut self, format: &PageFormat, count: usize) -> Result<Self::Pages>;
    /// Copies the keys and values in a page of a window's table, or of the main one.
    fn copy_page(&mut self, pages: &mut Self::Pages, table: Option<usize>, from: PageId, to: PageId);

    /// Prepares what all layers of a pass share.
    fn begin_pass(&mut self, batch: &Batch, ropes: &[RopeTable<Self::Vector>]);
    fn embed(&mut self, table: &Self::Matrix, tokens: &[u32], out: &mut Self::Rows);
    fn rms_norm(&mut self, input: &Self::Rows, weight: &Self::Vector, epsilon: f32, out: &mut Self::Rows);
    /// Normalizes a range of each row's columns in place, in runs as long as `weight`.
    fn rms_norm_columns(&mut self, rows: &mut Self::Rows, columns: Range<usize>, weight: &Self::Vector, epsilon: f32);
    fn project(&mut self, input: &Self::Rows, weights: &Self::Matrix, out: &mut Self::Rows);
    /// Adds the projection to `residual`.
    fn project_onto(&mut self, input: &Self::Rows, weights: &Self::Matrix, residual: &mut Self::Rows);
    /// Projects as either of those does, and adds to each row its adapter's update, before any activation. A row
    /// without one gets the bits that they give.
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
    /// Multiplies each row by `function` of some `columns` of the same row of `factors`: as many as it has, or one.
    fn multiply_rows(
        &mut self,
        rows: &mut Self::Rows,
        factors: &Self::Rows,
        columns: Range<usize>,
        function: Pointwise,
    );
    /// Makes `out` `width` wide, and fills its columns from `first` on. It keeps what other parts put into it.
    fn place_columns(&mut self, part: &Self::Rows, first: usize, width: usize, out: &mut Self::Rows);
    /// A pass may select from several inputs, but no other rows.
    fn select_rows(&mut self, input: &Self::Rows, rows: &[usize], out: &mut Self::Rows);
    fn filter_rows(
        &mut self,
        filter: RowFilter<Self::Vector>,
        offsets: &Self::Rows,
        input: &Self::Rows,
        out: &mut Self::Rows,
    );
    /// Sends each row to the experts with its best `scores`, and adds up their weighted results.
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
    /// Rotates `qkv`, stores its keys and values, and attends each row to its sequence so far.
    fn attend(
        &mut self,
        op: AttentionOp<Self::Vector>,
        batch: &Batch,
        qkv: &mut Self::Rows,
        pages: &mut Self::Pages,
        out: &mut Self::Rows,
    );
    /// Keeps each row of the batch in that row's slot.
    fn store_states(&mut self, rows: &Self::Rows, batch: &Batch, pages: &mut Self::Pages);
    fn load_states(&mut self, pages: &Self::Pages, slots: &[usize], out: &mut Self::Rows);
    /// Ends a pass, and sends it to the device without waiting for it.
    fn project_logits(
        &mut self,
        input: &Self::Rows,
        head: &Self::Matrix,
        last: Option<Pointwise>,
        out: &mut Self::Logits,
    );
    /// Ends a pass likewise, with rows that are logits already. `columns` has each id's column among them, or -1 for
    /// an id that is impossible.
    fn spread_logits(&mut self, input: &Self::Rows, columns: Option<&Self::Vector>, out: &mut Self::Logits);
    /// Ends a pass that makes no logits.
    fn end_pass(&mut self) {}

    /// Turns rows into tokens and logprobs where the rows are. The times leave out the wait for the pass.
    fn sample(
        &mut self,
        logits: &Self::Logits,
        layout: RowLayout,
        sequences: &mut [Verification],
    ) -> Result<SampleTimes>;
    /// Waits for the last pass, and returns the experts that it chose, as `[layer with experts][row][choice]`.
    fn routed_experts(&mut self) -> Result<&[u32]>;
    /// Gives prompt rows their logprobs where the rows are. The time leaves out the wait for the pass.
    fn score(&mut self, logits: &Self::Logits, layout: RowLayout, rows: &mut [PromptRow]) -> Result<Duration>;
    /// This is the only way for whole rows to reach the host: in place if the device shares its memory, else by a copy.
    fn stage<'a>(&'a mut self, logits: &'a Self::Logits, layout: RowLayout) -> Result<HostLogits<'a>>;
}
