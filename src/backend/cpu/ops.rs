//! The back end's ops on the CPU kernels.

use std::io;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::kernels::{
    self, Arena, AttentionScratch, Epilogue, Isa, KvStore, MatmulScratch, PackedMatrix, Packer, Pool, Rotation,
    StateStore,
};
use super::sampler::{HostLogits, SamplerWorker};
use crate::backend::staging::{HostMemory, Staging};
use crate::backend::{AttentionOp, Backend, BackendError, CACHE_MEMORY, Result};
use crate::sampling::{DecideTimes, PromptRow, RowLayout, Verification};
use crate::tensor::{Batch, KvShape, PageId, Quantization, StoredTensor};

/// A cheap op hands another thread this many rows at a time.
const ROWS_PER_TASK: usize = 4;

#[derive(Default)]
pub struct CpuRows {
    buffer: Vec<f32>,
    rows: usize,
    width: usize,
}

impl CpuRows {
    /// Returns the rows, which still hold whatever an earlier use left in them.
    fn reshape(&mut self, rows: usize, width: usize) -> &mut [f32] {
        (self.rows, self.width) = (rows, width);
        if self.buffer.len() < rows * width {
            self.buffer.resize(rows * width, 0.0);
        }
        self.values_mut()
    }

    pub fn values(&self) -> &[f32] {
        &self.buffer[..self.rows * self.width]
    }

    fn values_mut(&mut self) -> &mut [f32] {
        &mut self.buffer[..self.rows * self.width]
    }
}

#[derive(Default)]
pub struct CpuLogits(CpuRows);

pub struct CpuBackend {
    isa: Isa,
    pool: Pool,
    arena: Arena,
    rotation: Rotation,
    matmul: MatmulScratch,
    attention: AttentionScratch,
    samplers: Vec<SamplerWorker>,
    staging: Staging<HostMemory>,
}

impl CpuBackend {
    pub fn new(isa: Isa, threads: usize) -> io::Result<Self> {
        let pool = Pool::new(threads)?;
        Ok(Self {
            isa,
            samplers: (0..pool.threads()).map(|_| SamplerWorker::default()).collect(),
            pool,
            staging: Staging::default(),
            arena: Arena::default(),
            rotation: Rotation::default(),
            matmul: MatmulScratch::default(),
            attention: AttentionScratch::default(),
        })
    }

    fn packer(&mut self, quantization: Option<Quantization>) -> Packer<'_> {
        Packer { isa: self.isa, pool: &mut self.pool, arena: &mut self.arena, quantization }
    }

    fn host<'a>(&self, logits: &'a CpuLogits, layout: RowLayout) -> Result<HostLogits<'a>> {
        Ok(HostLogits::new(self.isa, logits.0.values(), logits.0.rows, layout)?)
    }
}

fn allocating(what: &'static str) -> impl Fn(io::Error) -> BackendError {
    move |source| BackendError::Allocation { what, source }
}

impl Backend for CpuBackend {
    type Matrix = PackedMatrix;
    type Vector = Vec<f32>;
    type Rows = CpuRows;
    type Logits = CpuLogits;
    type KvPages = KvStore;
    type States = StateStore;

    fn kind(&self) -> String {
        "cpu".to_owned()
    }

    fn memory_limit(&self) -> usize {
        crate::host::memory_limit()
    }

    fn load_matrix(&mut self, parts: &[StoredTensor], quantization: Option<Quantization>) -> Result<PackedMatrix> {
        self.packer(quantization).stacked(parts).map_err(allocating("the weights"))
    }

    fn load_gated_matrix(
        &mut self,
        gate: StoredTensor,
        up: StoredTensor,
        quantization: Option<Quantization>,
    ) -> Result<PackedMatrix> {
        self.packer(quantization).gated([gate, up]).map_err(allocating("the weights"))
    }

    fn load_vector(&mut self, values: Vec<f32>) -> Result<Vec<f32>> {
        Ok(values)
    }

    fn kv_bytes_per_token(shape: KvShape) -> usize {
        KvStore::bytes_per_token(shape)
    }

    fn new_kv_pages(&mut self, shape: KvShape) -> Result<KvStore> {
        KvStore::new(shape).map_err(allocating(CACHE_MEMORY))
    }

    fn new_states(&mut self, width: usize, slots: usize) -> Result<StateStore> {
        StateStore::new(width, slots).map_err(allocating(CACHE_MEMORY))
    }

    fn copy_page(&mut self, cache: &mut KvStore, from: PageId, to: PageId) {
        cache.copy_page(&mut self.pool, from, to);
    }

    fn begin_pass(&mut self, batch: &Batch, rope_frequencies: &Vec<f32>) {
        self.rotation.prepare(batch.positions(), rope_frequencies);
    }

    fn embed(&mut self, table: &PackedMatrix, tokens: &[u32], out: &mut CpuRows) {
        let out = out.reshape(tokens.len(), table.inputs());
        self.pool.for_chunks(out, table.inputs(), |row, out| table.read_row(tokens[row] as usize, out));
    }

    fn rms_norm(&mut self, input: &CpuRows, weight: &Vec<f32>, epsilon: f32, out: &mut CpuRows) {
        let (isa, chunk) = (self.isa, ROWS_PER_TASK * input.width);
        self.pool.for_chunks(out.reshape(input.rows, input.width), chunk, |task, out| {
            out.copy_from_slice(&input.values()[task * chunk..][..out.len()]);
            kernels::rms_norm(isa, out, weight, epsilon);
        });
    }

    fn rms_norm_columns(&mut self, rows: &mut CpuRows, columns: Range<usize>, weight: &Vec<f32>, epsilon: f32) {
        let (isa, width) = (self.isa, rows.width);
        self.pool.for_chunks(rows.values_mut(), ROWS_PER_TASK * width, |_, rows| {
            rows.chunks_exact_mut(width)
                .for_each(|row| kernels::rms_norm(isa, &mut row[columns.clone()], weight, epsilon));
        });
    }

    fn project(&mut self, input: &CpuRows, weights: &PackedMatrix, out: &mut CpuRows) {
        let out = out.reshape(input.rows, weights.outputs());
        kernels::matmul(&mut self.pool, &mut self.matmul, input.values(), weights, Epilogue::Store, out);
    }

    fn project_onto(&mut self, input: &CpuRows, weights: &PackedMatrix, residual: &mut CpuRows) {
        let out = residual.values_mut();
        kernels::matmul(&mut self.pool, &mut self.matmul, input.values(), weights, Epilogue::Accumulate, out);
    }

    fn add_bias(&mut self, rows: &mut CpuRows, bias: &Vec<f32>) {
        for row in rows.values_mut().chunks_exact_mut(bias.len()) {
            row.iter_mut().zip(bias).for_each(|(value, bias)| *value += bias);
        }
    }

    fn add_rows(&mut self, rows: &mut CpuRows, addend: &CpuRows) {
        rows.values_mut().iter_mut().zip(addend.values()).for_each(|(value, addend)| *value += addend);
    }

    fn attend(
        &mut self,
        op: AttentionOp<Vec<f32>>,
        batch: &Batch,
        qkv: &mut CpuRows,
        cache: &mut KvStore,
        out: &mut CpuRows,
    ) {
        let (isa, heads, pool) = (self.isa, cache.heads(), &mut self.pool);
        if let Some([query_norm, key_norm]) = op.head_norms {
            pool.for_chunks(qkv.values_mut(), heads.qkv_width(), |_, row| {
                let (queries, rest) = row.split_at_mut(heads.query_width());
                kernels::rms_norm(isa, queries, query_norm, op.epsilon);
                kernels::rms_norm(isa, &mut rest[..heads.kv_width()], key_norm, op.epsilon);
            });
        }
        cache.write(pool, op.layer, qkv.values_mut(), batch.cache_slots(), op.rotates.then_some(&self.rotation));
        let out = out.reshape(qkv.rows, heads.query_width());
        kernels::attend(isa, pool, &mut self.attention, cache, op.layer, op.window, batch, qkv.values(), out);
    }

    fn store_states(&mut self, rows: &CpuRows, batch: &Batch, states: &mut StateStore) {
        for (row, &slot) in rows.values().chunks_exact(states.width()).zip(batch.cache_slots()) {
            states.row_mut(slot).copy_from_slice(row);
        }
    }

    fn load_states(&mut self, states: &StateStore, slots: &[usize], out: &mut CpuRows) {
        for (out, &slot) in out.reshape(slots.len(), states.width()).chunks_exact_mut(states.width()).zip(slots) {
            out.copy_from_slice(states.row(slot));
        }
    }

    fn project_logits(&mut self, input: &CpuRows, head: &PackedMatrix, out: &mut CpuLogits) {
        self.project(input, head, &mut out.0);
    }

    fn decide(&mut self, logits: &CpuLogits, layout: RowLayout, sequences: &mut [Verification]) -> Result<DecideTimes> {
        let start = Instant::now();
        let logits = self.host(logits, layout)?;
        self.samplers.iter_mut().for_each(|worker| worker.times = DecideTimes::default());
        self.pool.for_items(&mut self.samplers, sequences, |worker, sequence| worker.decide(logits, sequence));
        // Threads sample and record in turn while a row is in their cache, so the wall time is split in proportion.
        let logprobs: Duration = self.samplers.iter().map(|worker| worker.times.logprobs).sum();
        let both = logprobs + self.samplers.iter().map(|worker| worker.times.sample).sum::<Duration>();
        let wall = start.elapsed();
        let logprobs = if both.is_zero() { both } else { wall.mul_f64(logprobs.div_duration_f64(both)) };
        Ok(DecideTimes { sample: wall.saturating_sub(logprobs), logprobs })
    }

    fn score(&mut self, logits: &CpuLogits, layout: RowLayout, rows: &mut [PromptRow]) -> Result<Duration> {
        let (start, logits) = (Instant::now(), self.host(logits, layout)?);
        self.pool.for_items(&mut self.samplers, rows, |worker, row| worker.score(logits, row));
        Ok(start.elapsed())
    }

    fn stage<'a>(&'a mut self, logits: &'a CpuLogits, layout: RowLayout) -> Result<HostLogits<'a>> {
        let CpuRows { buffer, rows, width } = &logits.0;
        let words = self.staging.on_host(&mut HostMemory, buffer, rows * width)?;
        Ok(HostLogits::new(self.isa, bytemuck::cast_slice(words), *rows, layout)?)
    }
}
