//! The CPU's implementation of [`Backend`].

use std::io;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::experts::ExpertMixer;
use super::k_quants::to_q4_k;
use super::kernels::{
    self, Arena, AttentionParams, AttentionScratch, DeltaWeights, Epilogue, Isa, MatmulScratch, PackedMatrix,
    PackedUpdate, Packer, PageStore, Pool, RecurrenceScratch, Rotation, UpdatedRows,
};
use super::sampler::{HostLogits, SamplerWorker};
use crate::backend::staging::{HostMemory, Staging};
use crate::backend::{
    Adaptation, AdaptedRows, AttentionOp, Backend, BackendError, CACHE_MEMORY, Experts, Recurrence, Result, RopeTable,
    RowFilter, Sizing,
};
use crate::sampling::{PromptRow, RowLayout, SampleTimes, Verification};
use crate::tensor::{
    Arithmetic, Batch, Gating, HeldTensor, LowRank, PageFormat, PageId, Pointwise, Quantization, StoredTensor,
};

/// A cheap row-wise op gives each task this many rows.
const ROWS_PER_TASK: usize = 4;
/// An elementwise op gives each task this many values.
const VALUES_PER_TASK: usize = 8192;

#[derive(Default)]
pub struct CpuRows {
    buffer: Vec<f32>,
    rows: usize,
    width: usize,
}

impl CpuRows {
    /// Returns the rows, which still hold whatever an earlier use left in them.
    fn reshape(&mut self, rows: usize, width: usize) -> &mut [f32] {
        self.rows = rows;
        self.width = width;
        if self.buffer.len() < rows * width {
            self.buffer.resize(rows * width, 0.0);
        }
        self.values_mut()
    }

    pub fn values(&self) -> &[f32] {
        &self.buffer[..self.rows * self.width]
    }

    fn row(&self, row: usize) -> &[f32] {
        &self.values()[row * self.width..][..self.width]
    }

    fn values_mut(&mut self) -> &mut [f32] {
        &mut self.buffer[..self.rows * self.width]
    }
}

#[derive(Default)]
pub struct CpuLogits(CpuRows);

pub struct CpuBackend {
    isa: Isa,
    arithmetic: Arithmetic,
    pool: Pool,
    arena: Arena,
    rotations: Vec<Rotation>,
    experts: ExpertMixer,
    recurrence: RecurrenceScratch,
    matmul: MatmulScratch,
    attention: AttentionScratch,
    /// Scratch for the outputs of LoRA down projections.
    low_rank: Vec<f32>,
    samplers: Vec<SamplerWorker>,
    staging: Staging<HostMemory>,
}

impl CpuBackend {
    pub fn new(isa: Isa, threads: usize) -> io::Result<Self> {
        let pool = Pool::new(threads)?;
        Ok(Self {
            isa,
            arithmetic: Arithmetic::Exact,
            samplers: (0..pool.threads()).map(|_| SamplerWorker::default()).collect(),
            pool,
            staging: Staging::default(),
            arena: Arena::default(),
            rotations: Vec::new(),
            experts: ExpertMixer::default(),
            recurrence: RecurrenceScratch::default(),
            matmul: MatmulScratch::default(),
            attention: AttentionScratch::default(),
            low_rank: Vec::new(),
        })
    }

    /// The arithmetic decides how matrices are packed as they load.
    pub fn with_arithmetic(self, arithmetic: Arithmetic) -> Self {
        Self { arithmetic, ..self }
    }

    fn pack(
        &mut self,
        parts: &[StoredTensor],
        quantization: Option<Quantization>,
        pack: impl FnOnce(Packer, &[StoredTensor]) -> io::Result<PackedMatrix>,
    ) -> io::Result<PackedMatrix> {
        let &mut Self { isa, arithmetic, ref mut pool, ref mut arena, .. } = self;
        if quantization != Some(Quantization::Q4K) {
            return pack(Packer { isa, pool, arena, quantization, arithmetic }, parts);
        }
        let blocks = parts.iter().map(|&part| to_q4_k(pool, part)).collect::<io::Result<Vec<_>>>()?;
        let packer = Packer { isa, pool, arena, quantization: None, arithmetic };
        let views = Vec::from_iter(blocks.iter().map(HeldTensor::view));
        let matrix = pack(packer, &views)?;
        Ok(matrix.with_inputs(parts[0].columns))
    }

    /// Runs a cheap op on each row of `values`, with the row's index.
    fn for_rows(&mut self, values: &mut [f32], width: usize, work: impl Fn(usize, &mut [f32]) + Sync) {
        let count = VALUES_PER_TASK.div_ceil(width);
        self.pool.for_chunks(values, count * width, |task, rows| {
            rows.chunks_exact_mut(width).zip(task * count..).for_each(|(row, index)| work(index, row))
        });
    }

    fn host<'a>(&self, logits: &'a CpuLogits, layout: RowLayout) -> Result<HostLogits<'a>> {
        Ok(HostLogits::new(self.isa, logits.0.values(), logits.0.rows, layout)?)
    }
}

fn add(values: &mut [f32], addends: &[f32]) {
    values.iter_mut().zip(addends).for_each(|(value, addend)| *value += addend);
}

fn allocating(what: &'static str) -> impl Fn(io::Error) -> BackendError {
    move |source| BackendError::Allocation { what, source }
}

impl Backend for CpuBackend {
    type Matrix = PackedMatrix;
    type Vector = Vec<f32>;
    type Experts = Experts<PackedMatrix, Vec<f32>>;
    type Adapter = Vec<Option<PackedUpdate>>;
    type Rows = CpuRows;
    type Logits = CpuLogits;
    type Pages = PageStore;

    const NUMERICS_VERSION: u32 = 1;
    /// The cache gets only a quarter, because the host's memory is shared with requests and with other programs.
    const SIZING: Sizing = Sizing { cache_share: 0.25, prompt_tile_bytes: 16 << 20, prompt_tile_rows: 48 };

    fn kind(&self) -> String {
        "cpu".to_owned()
    }

    fn memory_limit(&self) -> usize {
        crate::host::memory_limit()
    }

    fn free_memory(&self) -> usize {
        crate::host::free_bytes()
    }

    fn sibling(&self) -> Result<Self> {
        let sibling = Self::new(self.isa, self.pool.threads()).map_err(allocating("threads"))?;
        Ok(sibling.with_arithmetic(self.arithmetic))
    }

    fn load_matrix(&mut self, parts: &[StoredTensor], quantization: Option<Quantization>) -> Result<PackedMatrix> {
        self.pack(parts, quantization, |packer, parts| packer.stacked(parts)).map_err(allocating("the weights"))
    }

    fn load_gated_matrix(
        &mut self,
        gate_and_up: [StoredTensor; 2],
        gating: Gating,
        quantization: Option<Quantization>,
    ) -> Result<PackedMatrix> {
        self.pack(&gate_and_up, quantization, |packer, parts| packer.gated([parts[0], parts[1]], gating))
            .map_err(allocating("the weights"))
    }

    fn load_vector(&mut self, values: Vec<f32>) -> Result<Vec<f32>> {
        Ok(values)
    }

    fn load_experts(&mut self, experts: Self::Experts) -> Result<Self::Experts> {
        Ok(experts)
    }

    fn load_adapter(&mut self, updates: Vec<Option<LowRank>>) -> Result<Self::Adapter> {
        PackedUpdate::pack_all(updates).map_err(allocating("the adapter"))
    }

    fn finish_loading(&mut self) -> Result<()> {
        self.arena = Arena::default();
        Ok(())
    }

    fn new_pages(&mut self, format: &PageFormat, count: usize) -> Result<PageStore> {
        PageStore::new(format, count).map_err(allocating(CACHE_MEMORY))
    }

    fn copy_page(&mut self, pages: &mut PageStore, table: Option<usize>, from: PageId, to: PageId) {
        pages.copy_page(table, from, to);
    }

    fn begin_pass(&mut self, batch: &Batch, ropes: &[RopeTable<Vec<f32>>]) {
        self.experts.routes.clear();
        self.rotations.resize_with(ropes.len(), Rotation::default);
        for (rotation, rope) in self.rotations.iter_mut().zip(ropes) {
            let frequencies = [&rope.frequencies[..], rope.long_or_usual()];
            rotation.prepare(&mut self.pool, batch, frequencies, rope.magnitude, &rope.layout);
        }
    }

    fn embed(&mut self, table: &PackedMatrix, tokens: &[u32], out: &mut CpuRows) {
        let out = out.reshape(tokens.len(), table.inputs());
        self.pool.for_chunks(out, table.inputs(), |row, out| table.read_row(tokens[row] as usize, out));
    }

    fn upload_rows(&mut self, values: &[f32], width: usize, out: &mut CpuRows) {
        out.reshape(values.len() / width, width).copy_from_slice(values);
    }

    fn replace_rows(&mut self, rows: &mut CpuRows, indices: &[usize], values: &[f32]) {
        let width = rows.width;
        assert_eq!(values.len(), indices.len() * width);
        for (index, row) in indices.iter().zip(values.chunks_exact(width)) {
            rows.values_mut()[index * width..][..width].copy_from_slice(row);
        }
    }

    fn rms_norm(&mut self, input: &CpuRows, weight: &Vec<f32>, epsilon: f32, out: &mut CpuRows) {
        let isa = self.isa;
        let chunk = ROWS_PER_TASK * input.width;
        self.pool.for_chunks(out.reshape(input.rows, input.width), chunk, |task, out| {
            out.copy_from_slice(&input.values()[task * chunk..][..out.len()]);
            kernels::rms_norm(isa, out, weight, epsilon);
        });
    }

    fn layer_norm(&mut self, input: &CpuRows, weight: &Vec<f32>, bias: &Vec<f32>, epsilon: f32, out: &mut CpuRows) {
        let isa = self.isa;
        self.for_rows(out.reshape(input.rows, input.width), input.width, |index, row| {
            row.copy_from_slice(input.row(index));
            kernels::center(isa, row);
            kernels::rms_norm(isa, row, weight, epsilon);
            add(row, bias);
        });
    }

    fn rms_norm_columns(&mut self, rows: &mut CpuRows, columns: Range<usize>, weight: &Vec<f32>, epsilon: f32) {
        let isa = self.isa;
        let width = rows.width;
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

    fn project_adapted(
        &mut self,
        input: &CpuRows,
        weights: &PackedMatrix,
        Adaptation { groups, product }: Adaptation<Self::Adapter>,
        accumulates: bool,
        out: &mut CpuRows,
    ) {
        let updated = groups.iter().filter_map(|&AdaptedRows { adapter, rows }| {
            Some(UpdatedRows { rows, update: adapter[product].as_ref()? })
        });
        let groups = Vec::from_iter(updated);
        let updates = kernels::project_down(self.isa, &mut self.pool, &mut self.low_rank, &groups, input.values());
        let epilogue = if accumulates { Epilogue::Accumulate } else { Epilogue::Store };
        let out = out.reshape(input.rows, weights.outputs());
        kernels::matmul_updated(
            &mut self.pool,
            &mut self.matmul,
            input.values(),
            weights,
            updates.as_ref(),
            epilogue,
            out,
        );
    }

    fn add_bias(&mut self, rows: &mut CpuRows, bias: &Vec<f32>) {
        self.for_rows(rows.values_mut(), bias.len(), |_, row| add(row, bias));
    }

    fn add_rows(&mut self, rows: &mut CpuRows, addend: &CpuRows) {
        self.for_rows(rows.values_mut(), addend.width, |index, row| add(row, addend.row(index)));
    }

    fn map_rows(&mut self, rows: &mut CpuRows, function: Pointwise) {
        let isa = self.isa;
        self.pool.for_chunks(rows.values_mut(), VALUES_PER_TASK, |_, values| kernels::map(isa, function, values));
    }

    fn multiply_rows(&mut self, rows: &mut CpuRows, factors: &CpuRows, columns: Range<usize>, function: Pointwise) {
        let isa = self.isa;
        let width = rows.width;
        assert!([1, width].contains(&columns.len()));
        self.pool.for_chunks(rows.values_mut(), width, |row, values| {
            let mut factors = factors.values()[row * factors.width..][columns.clone()].to_vec();
            kernels::map(isa, function, &mut factors);
            factors.resize(width, factors[0]);
            values.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor);
        });
    }

    fn scale_columns(&mut self, rows: &mut CpuRows, columns: Range<usize>, factors: &[f32]) {
        let width = rows.width;
        self.for_rows(rows.values_mut(), width, |index, row| {
            row[columns.clone()].iter_mut().for_each(|value| *value *= factors[index]);
        });
    }

    fn place_columns(&mut self, part: &CpuRows, first: usize, width: usize, out: &mut CpuRows) {
        self.for_rows(out.reshape(part.rows, width), width, |row, out| {
            out[first..first + part.width].copy_from_slice(part.row(row))
        });
    }

    fn select_rows(&mut self, input: &CpuRows, rows: &[usize], out: &mut CpuRows) {
        let out = out.reshape(rows.len(), input.width);
        self.for_rows(out, input.width, |index, out| out.copy_from_slice(input.row(rows[index])));
    }

    fn filter_rows(&mut self, filter: RowFilter<Vec<f32>>, offsets: &CpuRows, input: &CpuRows, out: &mut CpuRows) {
        let RowFilter { weights, taps, first_offset, group, block } = filter;
        let width = input.width;
        self.pool.for_chunks(out.reshape(input.rows, width), width, |row, out| {
            out.fill(0.0);
            for tap in 0..taps.min(row % block + 1) {
                let offsets = &offsets.row(row)[first_offset + tap * width / group..];
                let terms = weights[tap * width..].chunks(group).zip(input.row(row - tap).chunks(group));
                for ((sums, offset), (weights, values)) in out.chunks_mut(group).zip(offsets).zip(terms) {
                    (0..group).for_each(|channel| sums[channel] += (weights[channel] + offset) * values[channel]);
                }
            }
        });
    }

    fn mix_experts(&mut self, experts: &Self::Experts, scores: &CpuRows, input: &CpuRows, out: &mut CpuRows) {
        let out = out.reshape(input.rows, input.width);
        self.experts.mix(&mut self.pool, &mut self.matmul, experts, [scores.values(), input.values()], out);
    }

    fn gated_delta_rule(
        &mut self,
        Recurrence { layer, convolution, decay_rates, decay_biases }: &Recurrence<Vec<f32>>,
        batch: &Batch,
        projected: &CpuRows,
        pages: &mut PageStore,
        out: &mut CpuRows,
    ) {
        let out = out.reshape(projected.rows, pages.format.recurrent[*layer].shape.value_width());
        let weights = DeltaWeights { convolution, decay_rates, decay_biases };
        let scratch = &mut self.recurrence;
        kernels::gated_delta_rule(
            self.isa,
            &mut self.pool,
            scratch,
            pages,
            *layer,
            weights,
            batch,
            projected.values(),
            out,
        );
    }

    fn attend(
        &mut self,
        op: AttentionOp<Vec<f32>>,
        batch: &Batch,
        qkv: &mut CpuRows,
        pages: &mut PageStore,
        out: &mut CpuRows,
    ) {
        let AttentionOp { layer, score_divisor, .. } = op;
        let isa = self.isa;
        let heads = pages.format.kv[layer].heads;
        let pool = &mut self.pool;
        let width = qkv.width;
        if let Some([query_norm, key_norm]) = op.head_norms {
            pool.for_chunks(qkv.values_mut(), width, |_, row| {
                let (queries, rest) = row.split_at_mut(heads.query_width());
                kernels::rms_norm(isa, queries, query_norm, op.epsilon);
                kernels::rms_norm(isa, &mut rest[..heads.kv_width()], key_norm, op.epsilon);
            });
        }
        if let Some(rope) = op.rope {
            let rotated = heads.query_heads + if op.stores_keys { heads.kv_heads } else { 0 };
            self.rotations[rope].apply(pool, qkv.values_mut(), width, rotated, heads.head_dim);
        }
        if op.stores_keys {
            pages.write(isa, pool, layer, batch, qkv.values());
        }
        let Some(attention_mask) = op.attention_mask else { return };
        let attention_params =
            AttentionParams { layer, attention_mask, score_divisor, sinks: op.sinks.map(Vec::as_slice) };
        let out = out.reshape(qkv.rows, heads.query_width());
        kernels::attend(isa, pool, &mut self.attention, pages, attention_params, batch, qkv.values(), out);
    }

    fn store_states(&mut self, rows: &CpuRows, batch: &Batch, pages: &mut PageStore) {
        for (row, &slot) in rows.values().chunks_exact(rows.width).zip(batch.cache_slots()) {
            pages.final_state_mut(slot).copy_from_slice(row);
        }
    }

    fn load_states(&mut self, pages: &PageStore, slots: &[usize], out: &mut CpuRows) {
        let width = pages.format.hidden;
        for (out, &slot) in out.reshape(slots.len(), width).chunks_exact_mut(width).zip(slots) {
            out.copy_from_slice(pages.final_state(slot));
        }
    }

    fn stage_rows<'a>(&'a mut self, rows: &'a CpuRows) -> Result<&'a [f32]> {
        Ok(rows.values())
    }

    fn project_logits(&mut self, input: &CpuRows, head: &PackedMatrix, last: Option<Pointwise>, out: &mut CpuLogits) {
        self.project(input, head, &mut out.0);
        if let Some(function) = last {
            self.map_rows(&mut out.0, function);
        }
    }

    fn spread_logits(&mut self, input: &CpuRows, columns: Option<&Vec<f32>>, CpuLogits(out): &mut CpuLogits) {
        let Some(columns) = columns else { return self.place_columns(input, 0, input.width, out) };
        self.pool.for_chunks(out.reshape(input.rows, columns.len()), columns.len(), |row, out| {
            let logit = |&column: &f32| input.row(row).get(column as isize as usize).copied();
            out.iter_mut().zip(columns).for_each(|(out, column)| *out = logit(column).unwrap_or(f32::NEG_INFINITY));
        });
    }

    fn sample(&mut self, logits: &CpuLogits, layout: RowLayout, sequences: &mut [Verification]) -> Result<SampleTimes> {
        let start = Instant::now();
        let logits = self.host(logits, layout)?;
        self.samplers.iter_mut().for_each(|worker| worker.times = SampleTimes::default());
        self.pool.for_items(&mut self.samplers, sequences, |worker, sequence| worker.sample(logits, sequence));
        // Each thread computes a row's logprobs right after sampling it, so the two phases overlap. We split the wall
        // time in proportion to the threads' time in each.
        let logprobs: Duration = self.samplers.iter().map(|worker| worker.times.logprobs).sum();
        let both = logprobs + self.samplers.iter().map(|worker| worker.times.sample).sum::<Duration>();
        let wall = start.elapsed();
        let logprobs = if both.is_zero() { both } else { wall.mul_f64(logprobs.div_duration_f64(both)) };
        Ok(SampleTimes { sample: wall.saturating_sub(logprobs), logprobs })
    }

    fn routed_experts(&mut self) -> Result<&[u32]> {
        Ok(&self.experts.routes)
    }

    fn score(&mut self, logits: &CpuLogits, layout: RowLayout, rows: &mut [PromptRow]) -> Result<Duration> {
        let start = Instant::now();
        let logits = self.host(logits, layout)?;
        self.pool.for_items(&mut self.samplers, rows, |worker, row| worker.score(logits, row));
        Ok(start.elapsed())
    }

    fn stage<'a>(&'a mut self, logits: &'a CpuLogits, layout: RowLayout) -> Result<HostLogits<'a>> {
        let CpuRows { buffer, rows, width } = &logits.0;
        let words = self.staging.on_host(&mut HostMemory, buffer, rows * width)?;
        Ok(HostLogits::new(self.isa, bytemuck::cast_slice(words), *rows, layout)?)
    }
}
