//! The back end's ops as launches.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::cache::{CudaPages, Pass};
use super::driver::{Allocation, DeviceAddress};
use super::matrix::CudaMatrix;
use super::sampler::{DeviceRows, SamplerBuffers};
use super::stream::{Arguments, Buffer, Stream};
use crate::backend::cpu::{HostLogits, Isa};
use crate::backend::staging::Staging;
use crate::backend::{AttentionOp, Backend, BackendError, DeviceTraffic, Experts, Recurrence, Result, RopeTable};
use crate::sampling::{DecideTimes, PromptRow, RowError, RowLayout, Verification, decide_batched};
use crate::tensor::{Batch, Gating, PageFormat, PageId, Pointwise, Quantization, StoredTensor};

/// This much of the GPU's memory is left for a step's buffers and for graphs.
const RESERVED_BYTES: usize = 1 << 30;

#[derive(Default)]
pub struct CudaRows {
    buffer: Buffer,
    rows: usize,
    width: usize,
}

impl CudaRows {
    /// Returns the rows' address. They still hold whatever an earlier use left in them.
    fn reshape(&mut self, stream: &mut Stream, rows: usize, width: usize) -> Result<DeviceAddress> {
        (self.rows, self.width) = (0, 0);
        let address = stream.reserve(&mut self.buffer, rows * width)?;
        (self.rows, self.width) = (rows, width);
        Ok(address)
    }

    /// Launches a block for each row. A block's size depends only on the width.
    fn launch_each(&self, stream: &mut Stream, kernel: &str, arguments: &Arguments) {
        stream.launch(kernel, [self.rows, 1, 1], (self.width / 8).next_power_of_two().clamp(64, 512), arguments);
    }
}

#[derive(Default)]
pub struct CudaLogits(CudaRows);

pub struct CudaBackend {
    stream: Stream,
    kind: String,
    /// Rows that are staged to the host are read with these kernels.
    isa: Isa,
    /// A pass's first failure waits here until its result is asked for.
    fault: Option<BackendError>,
    pass: Pass,
    tokens: Staging<Stream>,
    head_slots: Staging<Stream>,
    staged_rows: Staging<Stream>,
    sampler: SamplerBuffers,
}

impl CudaBackend {
    pub(super) fn new(stream: Stream, kind: String, isa: Isa) -> Self {
        let (pass, tokens, head_slots, staged_rows, sampler) = Default::default();
        Self { stream, kind, isa, fault: None, pass, tokens, head_slots, staged_rows, sampler }
    }

    fn op(&mut self, op: impl FnOnce(&mut Self) -> Result<()>) {
        if self.fault.is_none() {
            self.fault = op(self).err();
        }
    }

    /// Waits for the pass that makes `logits`, and fails if that pass did.
    fn finish_pass(&mut self, CudaLogits(logits): &CudaLogits, layout: RowLayout) -> Result<()> {
        if let Some(fault) = self.fault.take() {
            self.stream.discard();
            return Err(fault);
        }
        self.stream.gpu.wait()?;
        let (rows, stride) = (logits.rows, layout.stride());
        if logits.width == stride {
            Ok(())
        } else {
            Err(RowError::ShortBatch { rows, stride, values: rows * logits.width }.into())
        }
    }

    fn rows<'a>(&'a mut self, logits: &CudaLogits, layout: RowLayout) -> Result<DeviceRows<'a>> {
        self.finish_pass(logits, layout)?;
        let (logits, rows) = (logits.0.buffer.address(), logits.0.rows);
        Ok(DeviceRows { stream: &mut self.stream, buffers: &mut self.sampler, logits, rows, layout })
    }
}

/// A model that needs such a kernel is refused before it is loaded.
fn no_kernel(what: &str) -> BackendError {
    BackendError::Device(format!("--device cuda has no kernel for {what}"))
}

impl Backend for CudaBackend {
    type Matrix = CudaMatrix;
    type Vector = Allocation;
    type Rows = CudaRows;
    type Logits = CudaLogits;
    type Pages = CudaPages;

    const RUNS_ALL_BLOCKS: bool = false;

    fn kind(&self) -> String {
        self.kind.clone()
    }

    fn take_traffic(&mut self) -> DeviceTraffic {
        std::mem::take(&mut self.stream.traffic)
    }

    fn memory_limit(&self) -> usize {
        self.stream.gpu.free_bytes().unwrap_or(0).saturating_sub(RESERVED_BYTES)
    }

    fn load_matrix(&mut self, parts: &[StoredTensor], quantization: Option<Quantization>) -> Result<CudaMatrix> {
        CudaMatrix::stacked(&self.stream, parts, quantization)
    }

    fn load_gated_matrix(
        &mut self,
        gate_and_up: [StoredTensor; 2],
        gating: Gating,
        quantization: Option<Quantization>,
    ) -> Result<CudaMatrix> {
        if gating != Gating::default() {
            return Err(no_kernel("this activation"));
        }
        CudaMatrix::gated(&self.stream, gate_and_up, quantization)
    }

    fn load_vector(&mut self, values: Vec<f32>) -> Result<Allocation> {
        let vector = self.stream.gpu.allocate(values.len(), "the weights (use a smaller --model)")?;
        vector.write(0, bytemuck::cast_slice(&values)).map(|()| vector)
    }

    fn new_pages(&mut self, format: &PageFormat, count: usize) -> Result<CudaPages> {
        CudaPages::new(&self.stream, format, count)
    }

    fn copy_page(&mut self, pages: &mut CudaPages, _: Option<usize>, from: PageId, to: PageId) {
        self.op(|_| pages.copy_page(from, to));
    }

    fn begin_pass(&mut self, batch: &Batch, ropes: &[RopeTable<Allocation>]) {
        self.stream.discard();
        self.op(|this| this.pass.begin(&mut this.stream, batch, ropes[0].frequencies.address));
    }

    fn embed(&mut self, table: &CudaMatrix, tokens: &[u32], out: &mut CudaRows) {
        self.op(|Self { stream, tokens: staging, .. }| {
            let output = out.reshape(stream, tokens.len(), table.inputs)?;
            let arguments = table.lookup(staging.on_device(stream, tokens)?.address, output);
            out.launch_each(stream, "embed", &arguments);
            Ok(())
        });
    }

    fn rms_norm(&mut self, input: &CudaRows, weight: &Allocation, epsilon: f32, out: &mut CudaRows) {
        self.op(|Self { stream, .. }| {
            let pointers = [input.buffer.address(), weight.address, out.reshape(stream, input.rows, input.width)?];
            out.launch_each(stream, "rms_norm", &Arguments::new(&pointers, &[input.width, input.width]).float(epsilon));
            Ok(())
        });
    }

    fn rms_norm_columns(&mut self, rows: &mut CudaRows, columns: Range<usize>, weight: &Allocation, epsilon: f32) {
        self.op(|Self { stream, .. }| {
            let start = rows.buffer.address().after_words(columns.start);
            let arguments = Arguments::new(&[start, weight.address, start], &[columns.len(), rows.width]);
            rows.launch_each(stream, "rms_norm", &arguments.float(epsilon));
            Ok(())
        });
    }

    fn project(&mut self, input: &CudaRows, weights: &CudaMatrix, out: &mut CudaRows) {
        self.op(|Self { stream, .. }| {
            assert_eq!(input.width, weights.inputs);
            let output = out.reshape(stream, input.rows, weights.outputs)?;
            weights.multiply(stream, input.buffer.address(), input.rows, output, false);
            Ok(())
        });
    }

    fn project_onto(&mut self, input: &CudaRows, weights: &CudaMatrix, residual: &mut CudaRows) {
        self.op(|Self { stream, .. }| {
            assert_eq!([input.rows, input.width, weights.outputs], [residual.rows, weights.inputs, residual.width]);
            weights.multiply(stream, input.buffer.address(), input.rows, residual.buffer.address(), true);
            Ok(())
        });
    }

    fn add_bias(&mut self, rows: &mut CudaRows, bias: &Allocation) {
        self.op(|Self { stream, .. }| {
            rows.launch_each(
                stream,
                "add_rows",
                &Arguments::new(&[rows.buffer.address(), bias.address], &[bias.words, 0]),
            );
            Ok(())
        });
    }

    fn add_rows(&mut self, rows: &mut CudaRows, addend: &CudaRows) {
        self.op(|Self { stream, .. }| {
            let pointers = [rows.buffer.address(), addend.buffer.address()];
            rows.launch_each(stream, "add_rows", &Arguments::new(&pointers, &[rows.width, addend.width]));
            Ok(())
        });
    }

    fn map_rows(&mut self, _: &mut CudaRows, _: Pointwise) {
        self.op(|_| Err(no_kernel("scaling rows")));
    }

    fn multiply_rows(&mut self, _: &mut CudaRows, _: &CudaRows, _: Range<usize>, _: Pointwise) {
        self.op(|_| Err(no_kernel("gates")));
    }

    fn mix_experts(&mut self, _: &Experts<CudaMatrix, Allocation>, _: &CudaRows, _: &CudaRows, _: &mut CudaRows) {
        self.op(|_| Err(no_kernel("experts")));
    }

    fn recur(&mut self, _: &Recurrence<Allocation>, _: &Batch, _: &CudaRows, _: &mut CudaPages, _: &mut CudaRows) {
        self.op(|_| Err(no_kernel("recurrent layers")));
    }

    fn attend(
        &mut self,
        spec: AttentionOp<Allocation>,
        _: &Batch,
        qkv: &mut CudaRows,
        cache: &mut CudaPages,
        out: &mut CudaRows,
    ) {
        self.op(|Self { stream, pass, .. }| {
            let output = out.reshape(stream, qkv.rows, cache.heads.query_width())?;
            cache.attend(stream, pass, spec, qkv.rows, [qkv.buffer.address(), output])
        });
    }

    fn store_states(&mut self, rows: &CudaRows, _: &Batch, pages: &mut CudaPages) {
        self.op(|Self { stream, pass, .. }| {
            let pointers = [rows.buffer.address(), pages.final_states.address, pass.slots()];
            rows.launch_each(stream, "move_states", &Arguments::new(&pointers, &[rows.width, 1]));
            Ok(())
        });
    }

    fn load_states(&mut self, pages: &CudaPages, slots: &[usize], out: &mut CudaRows) {
        self.op(|Self { stream, head_slots, .. }| {
            let output = out.reshape(stream, slots.len(), pages.hidden)?;
            let slots = Vec::from_iter(slots.iter().map(|&slot| slot as u32));
            let pointers = [output, pages.final_states.address, head_slots.on_device(stream, &slots)?.address];
            out.launch_each(stream, "move_states", &Arguments::new(&pointers, &[out.width, 0]));
            Ok(())
        });
    }

    fn project_logits(&mut self, input: &CudaRows, head: &CudaMatrix, last: Option<Pointwise>, out: &mut CudaLogits) {
        self.project(input, head, &mut out.0);
        last.into_iter().for_each(|function| self.map_rows(&mut out.0, function));
        self.op(|Self { stream, .. }| stream.flush());
    }

    fn decide(
        &mut self,
        logits: &CudaLogits,
        layout: RowLayout,
        sequences: &mut [Verification],
    ) -> Result<DecideTimes> {
        decide_batched(&mut self.rows(logits, layout)?, sequences)
    }

    fn score(&mut self, logits: &CudaLogits, layout: RowLayout, rows: &mut [PromptRow]) -> Result<Duration> {
        let (mut device_rows, start) = (self.rows(logits, layout)?, Instant::now());
        device_rows.score(rows)?;
        Ok(start.elapsed())
    }

    fn stage<'a>(&'a mut self, logits: &'a CudaLogits, layout: RowLayout) -> Result<HostLogits<'a>> {
        self.finish_pass(logits, layout)?;
        let CudaRows { buffer, rows, width } = &logits.0;
        let words = self.staged_rows.on_host(&mut self.stream, buffer, rows * width)?;
        Ok(HostLogits::new(self.isa, bytemuck::cast_slice(words), *rows, layout)?)
    }
}
