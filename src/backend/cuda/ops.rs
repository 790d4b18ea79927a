//! Implements the back end's ops as kernel launches.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::arena::WEIGHT_MEMORY;
use super::attention::{AttentionPass, BlockShape};
use super::driver::{Allocation, DeviceAddress};
use super::experts::{CudaExperts, ExpertMixer};
use super::launch::{Arguments, NONE};
use super::lists::Lists;
use super::low_rank::{CudaAdapter, LowRankPass};
use super::matmul::{Gemm, Schedule, Variant};
use super::matrix::{CudaMatrix, MatrixLoader};
use super::operand::OperandBuffer;
use super::pages::CudaPages;
use super::recurrence::{self, RecurrencePass};
use super::rows::{CudaRows, Others, Update};
use super::sampler::{DeviceRows, SamplerBuffers};
use super::stream::Stream;
use super::unbuilt::unbuilt;
use crate::backend::cpu::{HostLogits, Isa};
use crate::backend::staging::Staging;
use crate::backend::{
    Adaptation, AttentionOp, Backend, BackendError, DeviceTraffic, Experts, OptionalOp, Recurrence, Result, RopeTable,
    RowFilter, Sizing,
};
use crate::sampling::{PromptRow, RowError, RowLayout, SampleTimes, Verification, sample_batched};
use crate::tensor::{Batch, Gating, LowRank, PageFormat, PageId, Pointwise, Quantization, StoredTensor};

/// This much of the GPU's memory is always left for a step's buffers and for graphs.
const RESERVED_BYTES: usize = 1 << 30;
const UNCHANGED: Pointwise = Pointwise::Scale(1.0);

#[derive(Default)]
pub struct CudaLogits(CudaRows);

#[derive(Default)]
struct Buffers {
    loader: MatrixLoader,
    tokens: Lists,
    slots: Lists,
    head_slots: Lists,
    selection: Lists,
    operands: OperandBuffer,
    attention: AttentionPass,
    recurrence: RecurrencePass,
    experts: ExpertMixer,
    low_rank: LowRankPass,
    staged_rows: Staging<Stream>,
    sampler: SamplerBuffers,
}

pub struct CudaBackend {
    pub(super) stream: Stream,
    kind: String,
    /// The instruction set of the CPU kernels that read logits once they are on the host.
    isa: Isa,
    /// The first error of a pass, which is kept until the caller asks for the pass's result.
    fault: Option<BackendError>,
    buffers: Buffers,
    /// The start-up check sets this to run every matmul variant on a small GEMM.
    pub(super) forced_schedule: Option<Schedule>,
}

impl CudaBackend {
    pub(super) fn new(stream: Stream, kind: String, isa: Isa) -> Self {
        Self { stream, kind, isa, fault: None, buffers: Buffers::default(), forced_schedule: None }
    }

    fn op(&mut self, op: impl FnOnce(&mut Stream, &mut Buffers) -> Result<()>) {
        if self.fault.is_none() {
            self.fault = op(&mut self.stream, &mut self.buffers).and_then(|()| self.stream.flush_opening()).err();
        }
    }

    fn update(&mut self, rows: &mut CudaRows, update: Update, others: Others, function: Pointwise) {
        self.op(|stream, _| {
            rows.update(stream, update, others, function);
            Ok(())
        });
    }

    fn multiply(
        &mut self,
        input: &CudaRows,
        weights: &CudaMatrix,
        adaptation: Option<&Adaptation<CudaAdapter>>,
        accumulates: bool,
        out: &mut CudaRows,
    ) {
        let forced_schedule = self.forced_schedule;
        let shape = weights.shape;
        let rows = input.padded_rows();
        self.op(|stream, Buffers { operands, low_rank, .. }| {
            assert_eq!(input.width, shape.inputs);
            assert!(!accumulates || [out.rows, out.width] == [input.rows, shape.outputs]);
            let output = out.reshape(stream, input.rows, shape.outputs)?;
            let operand = input.narrowed(stream, operands)?;
            let columns = rows * stream.target.parts;
            let schedule = forced_schedule
                .unwrap_or_else(|| Schedule::new(stream, Variant::fastest(stream, shape, 1, columns), shape, columns));
            let matrix = weights.address();
            let routes = DeviceAddress::NULL;
            let is_gated = shape.activation.is_some();
            let addends = match adaptation.filter(|_| is_gated) {
                Some(adaptation) => low_rank.apply(stream, adaptation, input, 2 * shape.outputs, None)?,
                None => DeviceAddress::NULL,
            };
            Gemm { operand, rows, useful_rows: input.rows, shape, matrix, routes, addends, output, accumulates }
                .launch(stream, schedule);
            if let Some(adaptation) = adaptation.filter(|_| !is_gated) {
                low_rank.apply(stream, adaptation, input, shape.outputs, Some(output))?;
            }
            Ok(())
        });
    }

    /// Fails if the pass could not be sent.
    fn take_fault(&mut self) -> Result<()> {
        let Some(fault) = self.fault.take() else { return Ok(()) };
        self.stream.discard();
        Err(fault)
    }

    /// Fails if the pass that computes `logits` could not be sent, or if their width doesn't match `layout`.
    fn check_pass(&mut self, CudaLogits(logits): &CudaLogits, layout: RowLayout) -> Result<()> {
        self.take_fault()?;
        let rows = logits.rows;
        let stride = layout.stride();
        if logits.width == stride {
            Ok(())
        } else {
            Err(RowError::ShortBatch { rows, stride, values: rows * logits.width }.into())
        }
    }

    /// Runs `work` on the logits. Returns its result, and the time that it spent waiting for the forward pass.
    fn with_rows<T>(
        &mut self,
        logits: &CudaLogits,
        layout: RowLayout,
        work: impl FnOnce(&mut DeviceRows) -> Result<T>,
    ) -> Result<(T, Duration)> {
        self.check_pass(logits, layout)?;
        let mut rows = DeviceRows {
            stream: &mut self.stream,
            buffers: &mut self.buffers.sampler,
            logits: logits.0.address(),
            rows: logits.0.rows,
            layout,
            waited: Duration::ZERO,
        };
        let result = work(&mut rows)?;
        let waited = rows.waited;
        // If there were no rows to work on, `work` has not waited for the pass.
        self.stream.wait()?;
        Ok((result, waited))
    }
}

impl Backend for CudaBackend {
    type Matrix = CudaMatrix;
    type Vector = Allocation;
    type Experts = CudaExperts;
    type Adapter = CudaAdapter;
    type Rows = CudaRows;
    type Logits = CudaLogits;
    type Pages = CudaPages;

    const NUMERICS_VERSION: u32 = 2;
    /// The cache's share is large because the server is the GPU's only user. Tiles are large because the LM head reads
    /// all its weights once for each tile.
    const SIZING: Sizing = Sizing { cache_share: 0.75, prompt_tile_bytes: 128 << 20, prompt_tile_rows: 256 };

    fn kind(&self) -> String {
        self.kind.clone()
    }

    fn take_traffic(&mut self) -> DeviceTraffic {
        self.stream.take_traffic()
    }

    fn discard_traffic(&mut self) {
        self.stream.discard_traffic();
    }

    fn memory_limit(&self) -> usize {
        self.stream.gpu.free_bytes().unwrap_or(0).saturating_sub(RESERVED_BYTES)
    }

    fn free_memory(&self) -> usize {
        self.memory_limit()
    }

    fn sibling(&self) -> Result<Self> {
        Ok(Self::new(self.stream.sibling()?, self.kind.clone(), self.isa))
    }

    fn check_format(&self, format: &PageFormat) -> Result<()> {
        if !format.hidden.is_multiple_of(4) {
            return Err(unbuilt(&format!("a hidden_size of {}, which is no multiple of 4", format.hidden)));
        }
        for place in &format.kv {
            BlockShape::fitting(&self.stream, place.heads.head_dim, format.dtype)?;
        }
        for place in &format.recurrent {
            recurrence::check_shape(place.shape)?;
        }
        Ok(())
    }

    fn check_op(&self, op: OptionalOp) -> Result<()> {
        Err(match op {
            OptionalOp::Images => unbuilt("vision towers"),
            OptionalOp::LayerNorm => unbuilt("LayerNorm, which GPT-2 and GPT-NeoX have"),
            OptionalOp::ScaleColumns { from_position } => unbuilt(&format!(
                "`llama_4_scaling_beta`; --max-model-len {from_position} serves the model without them"
            )),
        })
    }

    fn load_matrix(&mut self, parts: &[StoredTensor], quantization: Option<Quantization>) -> Result<CudaMatrix> {
        self.buffers.loader.stacked(&mut self.stream, parts, quantization)
    }

    fn load_gated_matrix(
        &mut self,
        gate_and_up: [StoredTensor; 2],
        gating: Gating,
        quantization: Option<Quantization>,
    ) -> Result<CudaMatrix> {
        self.buffers.loader.gated(&mut self.stream, gate_and_up, gating, quantization)
    }

    fn load_vector(&mut self, values: Vec<f32>) -> Result<Allocation> {
        let vector = self.stream.gpu.allocate(values.len(), WEIGHT_MEMORY)?;
        vector.write(0, bytemuck::cast_slice(&values))?;
        Ok(vector)
    }

    fn load_experts(&mut self, experts: Experts<CudaMatrix, Allocation>) -> Result<CudaExperts> {
        CudaExperts::new(&self.stream, experts)
    }

    fn load_adapter(&mut self, updates: Vec<Option<LowRank>>) -> Result<CudaAdapter> {
        CudaAdapter::new(&self.stream, &updates)
    }

    fn finish_loading(&mut self) -> Result<()> {
        self.stream.discard();
        self.buffers.loader = MatrixLoader::default();
        self.stream.gpu.wait()
    }

    fn new_pages(&mut self, format: &PageFormat, count: usize) -> Result<CudaPages> {
        self.check_format(format)?;
        CudaPages::new(&self.stream, format, count)
    }

    fn copy_page(&mut self, pages: &mut CudaPages, table: Option<usize>, from: PageId, to: PageId) {
        self.op(|_, _| pages.copy_page(table, from, to));
    }

    fn begin_pass(&mut self, batch: &Batch, ropes: &[RopeTable<Allocation>]) {
        self.stream.begin_pass(batch.tokens().len());
        self.op(|stream, Buffers { slots, attention, recurrence, experts, low_rank, .. }| {
            recurrence.begin();
            experts.begin();
            low_rank.begin();
            slots.send_for_rows(stream, batch.cache_slots().iter().map(|&slot| slot as u32), NONE)?;
            attention.begin(stream, batch, ropes)
        });
    }

    /// A pass may call this for several tables, but must pass the same `tokens` each time, since they share a buffer.
    fn embed(&mut self, table: &CudaMatrix, tokens: &[u32], out: &mut CudaRows) {
        self.op(|stream, buffers| {
            let shape = table.shape;
            let output = out.reshape(stream, tokens.len(), table.shape.inputs)?;
            let token_ids = buffers.tokens.send_for_rows(stream, tokens.iter().copied(), 0)?;
            let pointers = [table.address(), token_ids, output];
            let launch = out.each_row("embed", (shape.inputs / 2).next_power_of_two().clamp(32, 512), 6);
            stream.launch(launch, Arguments::new(&pointers, &[shape.inputs, shape.tiles, shape.format as usize]));
            Ok(())
        });
    }

    fn rms_norm(&mut self, input: &CudaRows, weight: &Allocation, epsilon: f32, out: &mut CudaRows) {
        self.op(|stream, buffers| out.set_to_norm(stream, &mut buffers.operands, input, weight, epsilon));
    }

    fn layer_norm(&mut self, _: &CudaRows, _: &Allocation, _: &Allocation, _: f32, _: &mut CudaRows) {
        unreachable!("`check_op` has refused the model");
    }

    fn rms_norm_columns(&mut self, rows: &mut CudaRows, columns: Range<usize>, weight: &Allocation, epsilon: f32) {
        self.op(|stream, _| {
            rows.norm_runs(stream, columns, weight, epsilon);
            Ok(())
        });
    }

    fn project(&mut self, input: &CudaRows, weights: &CudaMatrix, out: &mut CudaRows) {
        self.multiply(input, weights, None, false, out);
    }

    fn project_onto(&mut self, input: &CudaRows, weights: &CudaMatrix, residual: &mut CudaRows) {
        self.multiply(input, weights, None, true, residual);
    }

    fn project_adapted(
        &mut self,
        input: &CudaRows,
        weights: &CudaMatrix,
        adaptation: Adaptation<CudaAdapter>,
        accumulates: bool,
        out: &mut CudaRows,
    ) {
        let has_update = adaptation.highest_rank() > 0;
        self.multiply(input, weights, has_update.then_some(&adaptation), accumulates, out);
    }

    fn add_bias(&mut self, rows: &mut CudaRows, bias: &Allocation) {
        self.update(rows, Update::Add, Others { first: bias.address, steps: [0, 1] }, UNCHANGED);
    }

    fn add_rows(&mut self, rows: &mut CudaRows, addend: &CudaRows) {
        self.update(rows, Update::Add, addend.columns(0..addend.width), UNCHANGED);
    }

    fn map_rows(&mut self, rows: &mut CudaRows, function: Pointwise) {
        self.update(rows, Update::Replace, rows.columns(0..rows.width), function);
    }

    fn multiply_rows(&mut self, rows: &mut CudaRows, factors: &CudaRows, columns: Range<usize>, function: Pointwise) {
        self.update(rows, Update::Multiply, factors.columns(columns), function);
    }

    fn upload_rows(&mut self, _: &[f32], _: usize, _: &mut CudaRows) {
        unreachable!("`check_op` has refused images");
    }

    fn replace_rows(&mut self, _: &mut CudaRows, _: &[usize], _: &[f32]) {
        unreachable!("`check_op` has refused images");
    }

    fn scale_columns(&mut self, _: &mut CudaRows, _: Range<usize>, _: &[f32]) {
        unreachable!("`check_op` has refused the model");
    }

    fn place_columns(&mut self, part: &CudaRows, first: usize, width: usize, out: &mut CudaRows) {
        self.op(|stream, _| {
            out.reshape(stream, part.rows, width)?;
            out.gather(stream, first..first + part.width, part, [DeviceAddress::NULL; 2]);
            Ok(())
        });
    }

    fn select_rows(&mut self, input: &CudaRows, rows: &[usize], out: &mut CudaRows) {
        self.op(|stream, Buffers { selection, .. }| {
            out.reshape(stream, rows.len(), input.width)?;
            let rows = selection.send_for_rows(stream, rows.iter().map(|&row| row as u32), 0)?;
            out.gather(stream, 0..input.width, input, [rows, DeviceAddress::NULL]);
            Ok(())
        });
    }

    fn filter_rows(&mut self, filter: RowFilter<Allocation>, offsets: &CudaRows, input: &CudaRows, out: &mut CudaRows) {
        self.op(|stream, _| out.set_to_filtered(stream, filter, [offsets, input]));
    }

    fn mix_experts(&mut self, layer: &CudaExperts, scores: &CudaRows, input: &CudaRows, out: &mut CudaRows) {
        self.op(|stream, Buffers { experts, operands, slots, .. }| {
            experts.mix(stream, operands, layer, slots.address, [scores, input], out)
        });
    }

    fn gated_delta_rule(
        &mut self,
        recurrence: &Recurrence<Allocation>,
        batch: &Batch,
        projected: &CudaRows,
        pages: &mut CudaPages,
        out: &mut CudaRows,
    ) {
        self.op(|stream, buffers| {
            buffers.recurrence.gated_delta_rule(stream, recurrence, batch, projected, pages, out)
        });
    }

    fn attend(
        &mut self,
        op: AttentionOp<Allocation>,
        batch: &Batch,
        qkv: &mut CudaRows,
        pages: &mut CudaPages,
        out: &mut CudaRows,
    ) {
        self.op(|stream, buffers| buffers.attention.attend(stream, op, batch, qkv, pages, out));
    }

    fn store_states(&mut self, rows: &CudaRows, _: &Batch, pages: &mut CudaPages) {
        self.op(|stream, buffers| {
            pages.move_states(stream, rows, buffers.slots.address, true);
            // The LM head's row count varies independently, so we flush here to keep it out of the layers' CUDA graph.
            stream.flush()
        });
    }

    fn load_states(&mut self, pages: &CudaPages, slots: &[usize], out: &mut CudaRows) {
        self.op(|stream, Buffers { head_slots, .. }| {
            out.reshape(stream, slots.len(), pages.format.hidden)?;
            let slots = head_slots.send_for_rows(stream, slots.iter().map(|&slot| slot as u32), NONE)?;
            pages.move_states(stream, out, slots, false);
            Ok(())
        });
    }

    fn stage_rows<'a>(&'a mut self, rows: &'a CudaRows) -> Result<&'a [f32]> {
        self.end_pass();
        self.take_fault()?;
        let words = self.buffers.staged_rows.on_host(&mut self.stream, rows.buffer(), rows.rows * rows.width)?;
        Ok(bytemuck::cast_slice(words))
    }

    fn project_logits(&mut self, input: &CudaRows, head: &CudaMatrix, last: Option<Pointwise>, out: &mut CudaLogits) {
        self.project(input, head, &mut out.0);
        if let Some(function) = last {
            self.map_rows(&mut out.0, function);
        }
        self.end_pass();
    }

    fn spread_logits(&mut self, input: &CudaRows, columns: Option<&Allocation>, CudaLogits(out): &mut CudaLogits) {
        self.op(|stream, _| {
            let (width, columns) = match columns {
                Some(list) => (list.words, list.address),
                None => (input.width, DeviceAddress::NULL),
            };
            out.reshape(stream, input.rows, width)?;
            out.gather(stream, 0..width, input, [DeviceAddress::NULL, columns]);
            stream.flush()
        });
    }

    fn end_pass(&mut self) {
        self.op(|stream, _| stream.flush());
    }

    fn sample(
        &mut self,
        logits: &CudaLogits,
        layout: RowLayout,
        sequences: &mut [Verification],
    ) -> Result<SampleTimes> {
        let (times, waited) = self.with_rows(logits, layout, |rows| sample_batched(rows, sequences))?;
        Ok(SampleTimes { sample: times.sample.saturating_sub(waited), ..times })
    }

    fn routed_experts(&mut self) -> Result<&[u32]> {
        self.buffers.experts.chosen_experts(&mut self.stream)
    }

    fn score(&mut self, logits: &CudaLogits, layout: RowLayout, rows: &mut [PromptRow]) -> Result<Duration> {
        let start = Instant::now();
        let ((), waited) = self.with_rows(logits, layout, |device_rows| device_rows.score(rows))?;
        Ok(start.elapsed().saturating_sub(waited))
    }

    fn stage<'a>(&'a mut self, logits: &'a CudaLogits, layout: RowLayout) -> Result<HostLogits<'a>> {
        self.check_pass(logits, layout)?;
        let CudaLogits(rows) = logits;
        let words = self.buffers.staged_rows.on_host(&mut self.stream, rows.buffer(), rows.rows * rows.width)?;
        Ok(HostLogits::new(self.isa, bytemuck::cast_slice(words), rows.rows, layout)?)
    }
}
