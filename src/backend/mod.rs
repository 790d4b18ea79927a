//! The ops that a device must provide for a model to run on it.

mod cpu;
mod cuda;
mod staging;

use std::ops::Range;
use std::time::Duration;

pub use cpu::{CpuBackend, Divergence, DivergenceScratch, HostLogits, InstructionSet, Isa, agrees_with_portable};
pub use cuda::CudaBackend;

use crate::sampling::{DecideTimes, PromptRow, RowError, RowLayout, Verification};
use crate::tensor::{Batch, KvShape, PageId, Quantization, StoredTensor};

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
}

/// The settings of one layer's attention.
pub struct AttentionOp<'a, Vector> {
    /// The layer's index within its group of keys and values.
    pub layer: usize,
    /// The most positions that a row sees, its own included.
    pub window: usize,
    pub rotates: bool,
    /// The weights of a norm over each query head and each key head, before the rotation.
    pub head_norms: Option<&'a [Vector; 2]>,
    pub epsilon: f32,
}

/// No row's result may depend on the other rows of its batch. Outputs are reused buffers that only ever grow.
///
/// The ops of a pass may only be queued, so they return nothing. [`Self::decide`], [`Self::score`] and [`Self::stage`]
/// wait for the pass, and fail if any of its ops did.
pub trait Backend: Send + 'static {
    type Matrix: Send;
    type Vector: Send;
    /// Rows of activations.
    type Rows: Default + Send;
    /// Rows of logits, wherever the device keeps them.
    type Logits: Default + Send;
    /// The paged keys and values of a group of attention layers.
    type KvPages: Send;
    /// One row of f32 activations for each slot of the cache.
    type States: Send;

    /// Names the kind of device in the fingerprint, since bits agree only within one kind.
    fn kind(&self) -> String;
    /// Returns the traffic since the last call.
    fn take_traffic(&mut self) -> DeviceTraffic {
        DeviceTraffic::default()
    }
    /// Returns the bytes that weights and cache together may take.
    fn memory_limit(&self) -> usize;
    /// Loads a matrix whose outputs are the rows of `parts`, one after another.
    fn load_matrix(&mut self, parts: &[StoredTensor], quantization: Option<Quantization>) -> Result<Self::Matrix>;
    /// Loads a matrix that projects to `silu(gate) * up`.
    fn load_gated_matrix(
        &mut self,
        gate: StoredTensor,
        up: StoredTensor,
        quantization: Option<Quantization>,
    ) -> Result<Self::Matrix>;
    fn load_vector(&mut self, values: Vec<f32>) -> Result<Self::Vector>;
    fn kv_bytes_per_token(shape: KvShape) -> usize;
    fn new_kv_pages(&mut self, shape: KvShape) -> Result<Self::KvPages>;
    fn new_states(&mut self, width: usize, slots: usize) -> Result<Self::States>;
    fn copy_page(&mut self, pages: &mut Self::KvPages, from: PageId, to: PageId);

    /// Prepares what all layers of a pass share.
    fn begin_pass(&mut self, batch: &Batch, rope_frequencies: &Self::Vector);
    fn embed(&mut self, table: &Self::Matrix, tokens: &[u32], out: &mut Self::Rows);
    fn rms_norm(&mut self, input: &Self::Rows, weight: &Self::Vector, epsilon: f32, out: &mut Self::Rows);
    /// Normalizes a range of each row's columns in place. `weight` has one value for each of them.
    fn rms_norm_columns(&mut self, rows: &mut Self::Rows, columns: Range<usize>, weight: &Self::Vector, epsilon: f32);
    fn project(&mut self, input: &Self::Rows, weights: &Self::Matrix, out: &mut Self::Rows);
    /// Adds the projection to `residual`.
    fn project_onto(&mut self, input: &Self::Rows, weights: &Self::Matrix, residual: &mut Self::Rows);
    fn add_bias(&mut self, rows: &mut Self::Rows, bias: &Self::Vector);
    fn add_rows(&mut self, rows: &mut Self::Rows, addend: &Self::Rows);
    /// Rotates `qkv`, stores its keys and values, and attends each row to its sequence so far.
    fn attend(
        &mut self,
        op: AttentionOp<Self::Vector>,
        batch: &Batch,
        qkv: &mut Self::Rows,
        pages: &mut Self::KvPages,
        out: &mut Self::Rows,
    );
    /// Keeps each row of the batch in that row's slot.
    fn store_states(&mut self, rows: &Self::Rows, batch: &Batch, states: &mut Self::States);
    fn load_states(&mut self, states: &Self::States, slots: &[usize], out: &mut Self::Rows);
    /// Ends a pass, and sends it to the device without waiting for it.
    fn project_logits(&mut self, input: &Self::Rows, head: &Self::Matrix, out: &mut Self::Logits);

    /// Turns rows into tokens and logprobs where the rows are. The times leave out the wait for the pass.
    fn decide(
        &mut self,
        logits: &Self::Logits,
        layout: RowLayout,
        sequences: &mut [Verification],
    ) -> Result<DecideTimes>;
    /// Gives prompt rows their logprobs where the rows are. The time leaves out the wait for the pass.
    fn score(&mut self, logits: &Self::Logits, layout: RowLayout, rows: &mut [PromptRow]) -> Result<Duration>;
    /// This is the only way for whole rows to reach the host: in place if the device shares its memory, else by a copy.
    fn stage<'a>(&'a mut self, logits: &'a Self::Logits, layout: RowLayout) -> Result<HostLogits<'a>>;
}
