//! The ops that a device must provide for a model to run on it.

mod cpu;
mod cuda;
mod staging;

pub use cpu::CpuBackend;
pub use cuda::CudaBackend;

use crate::sampling::{DecideTimes, HostLogits, PromptRow, RowError, RowLayout, Verification};
use crate::tensor::{Batch, KvShape, PageId, Quantization, StoredTensor};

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

/// Between the host and a device that has its own memory.
#[derive(Clone, Copy, Default)]
pub struct DeviceTraffic {
    pub bytes_to_device: usize,
    pub bytes_to_host: usize,
    pub graph_replays: usize,
}

/// One layer's attention.
pub struct Attention<'a, Vector> {
    pub layer: usize,
    /// The most positions that a row sees, its own included.
    pub window: usize,
    pub rotates: bool,
    /// The weights of a norm over each query head and each key head, before the rotation.
    pub head_norms: Option<&'a [Vector; 2]>,
    pub epsilon: f32,
}

/// No row's result may depend on the other rows of its batch. Outputs are reused buffers that only ever grow.
pub trait Backend: Send + 'static {
    type Matrix: Send;
    type Vector: Send;
    /// Rows of activations.
    type Rows: Default + Send;
    /// Rows of logits, wherever the device keeps them.
    type Logits: Default + Send;
    type Cache: Send;

    /// Part of the fingerprint: bits agree only within one kind of device.
    fn kind(&self) -> String;
    /// Since the last call.
    fn take_traffic(&mut self) -> DeviceTraffic {
        DeviceTraffic::default()
    }
    /// The bytes that weights and cache together may take.
    fn memory_limit(&self) -> usize;
    /// A matrix whose outputs are the rows of `parts`, one after another.
    fn load_matrix(&mut self, parts: &[StoredTensor], quantization: Option<Quantization>) -> Result<Self::Matrix>;
    /// A matrix that projects to `silu(gate) * up`.
    fn load_gated_matrix(
        &mut self,
        gate: StoredTensor,
        up: StoredTensor,
        quantization: Option<Quantization>,
    ) -> Result<Self::Matrix>;
    fn load_vector(&mut self, values: Vec<f32>) -> Result<Self::Vector>;
    fn cache_bytes_per_token(shape: KvShape) -> usize;
    fn new_cache(&mut self, shape: KvShape) -> Result<Self::Cache>;
    /// Keys and values only.
    fn copy_page(&mut self, cache: &mut Self::Cache, from: PageId, to: PageId);

    /// Prepares what all layers of a step share.
    fn begin_step(&mut self, batch: &Batch, rope_frequencies: &Self::Vector);
    fn embed(&mut self, table: &Self::Matrix, tokens: &[u32], out: &mut Self::Rows);
    fn rms_norm(&mut self, input: &Self::Rows, weight: &Self::Vector, epsilon: f32, out: &mut Self::Rows);
    fn project(&mut self, input: &Self::Rows, weights: &Self::Matrix, out: &mut Self::Rows);
    /// Adds the projection to `residual`.
    fn project_onto(&mut self, input: &Self::Rows, weights: &Self::Matrix, residual: &mut Self::Rows);
    fn add_bias(&mut self, rows: &mut Self::Rows, bias: &Self::Vector);
    /// Rotates `qkv`, stores its keys and values, and attends each row to its sequence so far.
    fn attend(
        &mut self,
        spec: Attention<Self::Vector>,
        batch: &Batch,
        qkv: &mut Self::Rows,
        cache: &mut Self::Cache,
        out: &mut Self::Rows,
    );
    /// Keeps each row of the batch beside its keys and values.
    fn store_states(&mut self, states: &Self::Rows, batch: &Batch, cache: &mut Self::Cache);
    fn load_states(&mut self, cache: &mut Self::Cache, slots: &[usize], out: &mut Self::Rows);
    fn project_logits(&mut self, input: &Self::Rows, head: &Self::Matrix, out: &mut Self::Logits);

    /// Turns rows into tokens and logprobs where the rows are, and says how the wall time divided.
    fn decide(
        &mut self,
        logits: &Self::Logits,
        layout: RowLayout,
        sequences: &mut [Verification],
    ) -> Result<DecideTimes>;
    /// Gives prompt rows their logprobs where the rows are.
    fn score(&mut self, logits: &Self::Logits, layout: RowLayout, rows: &mut [PromptRow]) -> Result<()>;
    /// The only way for whole rows to reach the host: in place if the device shares its memory, else by a copy.
    fn stage<'a>(&'a mut self, logits: &'a Self::Logits, layout: RowLayout) -> Result<HostLogits<'a>>;
}
