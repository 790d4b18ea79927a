//! A back end for tests that injects a fault when a step contains one of a few special tokens.

use std::ops::Range;
use std::time::Duration;

use crate::backend::{
    Adaptation, AttentionOp, Backend, BackendError, CpuBackend, Experts, HostLogits, Recurrence, Result, RopeTable,
    RowFilter, Sizing,
};
use crate::sampling::{PromptRow, RowLayout, SampleTimes, Verification};
use crate::tensor::{Batch, Gating, LowRank, PageFormat, PageId, Pointwise, Quantization, StoredTensor};

/// Panics between two layers, when some keys and values are written and others aren't.
pub const PANIC: u8 = b'!';
pub const ERROR: u8 = b'?';
/// Panics, and makes the back end compute wrong results from then on.
pub const CORRUPT: u8 = b'#';
pub const HANG: u8 = b'~';

type Cpu = CpuBackend;

pub struct Faulty {
    inner: Cpu,
    tokens: Vec<u32>,
    corrupted: bool,
}

impl Faulty {
    pub fn new(inner: Cpu) -> Self {
        Self { inner, tokens: Vec::new(), corrupted: false }
    }

    fn has(&self, cue: u8) -> bool {
        self.tokens.contains(&cue.into())
    }
}

macro_rules! pass_on {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) $(-> $output:ty)?;)*) => {
        $(fn $name(&mut self, $($argument: $kind),*) $(-> $output)? { self.inner.$name($($argument),*) })*
    };
}

impl Backend for Faulty {
    type Matrix = <Cpu as Backend>::Matrix;
    type Vector = <Cpu as Backend>::Vector;
    type Experts = <Cpu as Backend>::Experts;
    type Adapter = <Cpu as Backend>::Adapter;
    type Rows = <Cpu as Backend>::Rows;
    type Logits = <Cpu as Backend>::Logits;
    type Pages = <Cpu as Backend>::Pages;

    const NUMERICS_VERSION: u32 = Cpu::NUMERICS_VERSION;
    const SIZING: Sizing = Cpu::SIZING;

    pass_on! {
        fn load_matrix(parts: &[StoredTensor], quantization: Option<Quantization>) -> Result<Self::Matrix>;
        fn load_gated_matrix(gate_and_up: [StoredTensor; 2], gating: Gating, quantization: Option<Quantization>) -> Result<Self::Matrix>;
        fn load_vector(values: Vec<f32>) -> Result<Self::Vector>;
        fn load_experts(experts: Experts<Self::Matrix, Self::Vector>) -> Result<Self::Experts>;
        fn load_adapter(updates: Vec<Option<LowRank>>) -> Result<Self::Adapter>;
        fn finish_loading() -> Result<()>;
        fn routed_experts() -> Result<&[u32]>;
        fn project_adapted(input: &Self::Rows, weights: &Self::Matrix, adaptation: Adaptation<Self::Adapter>, accumulates: bool, out: &mut Self::Rows);
        fn new_pages(format: &PageFormat, count: usize) -> Result<Self::Pages>;
        fn copy_page(pages: &mut Self::Pages, table: Option<usize>, from: PageId, to: PageId);
        fn map_rows(rows: &mut Self::Rows, function: Pointwise);
        fn multiply_rows(rows: &mut Self::Rows, factors: &Self::Rows, columns: Range<usize>, function: Pointwise);
        fn place_columns(part: &Self::Rows, first: usize, width: usize, out: &mut Self::Rows);
        fn select_rows(input: &Self::Rows, rows: &[usize], out: &mut Self::Rows);
        fn filter_rows(filter: RowFilter<Self::Vector>, offsets: &Self::Rows, input: &Self::Rows, out: &mut Self::Rows);
        fn spread_logits(input: &Self::Rows, columns: Option<&Self::Vector>, out: &mut Self::Logits);
        fn mix_experts(experts: &Self::Experts, scores: &Self::Rows, input: &Self::Rows, out: &mut Self::Rows);
        fn gated_delta_rule(recurrence: &Recurrence<Self::Vector>, batch: &Batch, projected: &Self::Rows, pages: &mut Self::Pages, out: &mut Self::Rows);
        fn embed(table: &Self::Matrix, tokens: &[u32], out: &mut Self::Rows);
        fn project(input: &Self::Rows, weights: &Self::Matrix, out: &mut Self::Rows);
        fn project_onto(input: &Self::Rows, weights: &Self::Matrix, residual: &mut Self::Rows);
        fn upload_rows(values: &[f32], width: usize, out: &mut Self::Rows);
        fn replace_rows(rows: &mut Self::Rows, indices: &[usize], values: &[f32]);
        fn add_bias(rows: &mut Self::Rows, bias: &Self::Vector);
        fn add_rows(rows: &mut Self::Rows, addend: &Self::Rows);
        fn layer_norm(input: &Self::Rows, weight: &Self::Vector, bias: &Self::Vector, epsilon: f32, out: &mut Self::Rows);
        fn scale_columns(rows: &mut Self::Rows, columns: Range<usize>, factors: &[f32]);
        fn rms_norm_columns(rows: &mut Self::Rows, columns: Range<usize>, weight: &Self::Vector, epsilon: f32);
        fn store_states(rows: &Self::Rows, batch: &Batch, pages: &mut Self::Pages);
        fn load_states(pages: &Self::Pages, slots: &[usize], out: &mut Self::Rows);
        fn project_logits(input: &Self::Rows, head: &Self::Matrix, last: Option<Pointwise>, out: &mut Self::Logits);
        fn score(logits: &Self::Logits, layout: RowLayout, rows: &mut [PromptRow]) -> Result<Duration>;
    }

    fn kind(&self) -> String {
        self.inner.kind()
    }

    fn memory_limit(&self) -> usize {
        self.inner.memory_limit()
    }

    fn free_memory(&self) -> usize {
        self.inner.free_memory()
    }

    fn sibling(&self) -> Result<Self> {
        self.inner.sibling().map(Self::new)
    }

    fn stage_rows<'a>(&'a mut self, rows: &'a Self::Rows) -> Result<&'a [f32]> {
        self.inner.stage_rows(rows)
    }

    fn stage<'a>(&'a mut self, logits: &'a Self::Logits, layout: RowLayout) -> Result<HostLogits<'a>> {
        self.inner.stage(logits, layout)
    }

    fn begin_pass(&mut self, batch: &Batch, ropes: &[RopeTable<Self::Vector>]) {
        self.tokens = batch.tokens().to_vec();
        self.corrupted |= self.has(CORRUPT);
        if self.has(HANG) {
            loop {
                std::thread::park();
            }
        }
        self.inner.begin_pass(batch, ropes);
    }

    fn rms_norm(&mut self, input: &Self::Rows, weight: &Self::Vector, epsilon: f32, out: &mut Self::Rows) {
        self.inner.rms_norm(input, weight, if self.corrupted { 2.0 * epsilon } else { epsilon }, out);
    }

    fn attend(
        &mut self,
        spec: AttentionOp<Self::Vector>,
        batch: &Batch,
        qkv: &mut Self::Rows,
        cache: &mut Self::Pages,
        out: &mut Self::Rows,
    ) {
        assert!(spec.layer == 0 || !(self.has(PANIC) || self.has(CORRUPT)), "an injected fault");
        self.inner.attend(spec, batch, qkv, cache, out);
    }

    fn sample(
        &mut self,
        logits: &Self::Logits,
        layout: RowLayout,
        sequences: &mut [Verification],
    ) -> Result<SampleTimes> {
        if self.has(ERROR) {
            return Err(BackendError::Allocation { what: "a buffer", source: std::io::ErrorKind::OutOfMemory.into() });
        }
        self.inner.sample(logits, layout, sequences)
    }
}
