//! Checks that each op of a synthetic layer gives rows close to the CPU's, and gives the same bits however the rows are
//! batched.

use std::ops::Range;

use indexmap::{IndexMap, IndexSet};

use super::comparison::Output;
use super::sample_data::{tensor, values};
use crate::backend::cpu::CpuBackend;
use crate::backend::cuda::CudaBackend;
use crate::backend::{Adaptation, AdaptedRows, AttentionOp, Backend, Expert, Experts, Recurrence, Result, RopeTable};
use crate::tensor::{
    Activation, Arithmetic, AttentionMask, Batch, CacheNeeds, DeltaShape, Dtype, Gating, HeadShape, KvDtype, LowRank,
    LowRankPart, PageFormat, PageTable, Pointwise,
};

const HIDDEN: usize = 20;
const INTERMEDIATE: usize = 12;
const VOCABULARY: usize = 50;
const EXPERTS: usize = 3;
const RANK: usize = 3;
const HEADS: HeadShape = HeadShape { query_heads: 2, kv_heads: 1, head_dim: 8 };
const DELTA: DeltaShape =
    DeltaShape { key_heads: 1, value_heads: 2, key_dim: 8, value_dim: 10, taps: 4, has_tiled_heads: false };
/// These chunks cover padding rows, split-KV attention and graph replay.
const CHUNKS: [usize; 6] = [59, 12, 2, 2, 2, 2];
const TOKENS: usize = 79;
/// This many of the last rows go through the head.
const HEAD_ROWS: usize = 2;
const RECURRENCE: &str = "the recurrence";

#[derive(Clone, Copy)]
struct Case {
    dtype: Dtype,
    kv_dtype: KvDtype,
    activation: Activation,
}

struct Sample<B: Backend> {
    case: Case,
    /// The tied embedding and LM head, followed by the projections in the order of their use.
    matrices: [B::Matrix; 5],
    gated: B::Matrix,
    /// The adapter updates two linear layers: the QKV projection and the gated matrix.
    adapter: B::Adapter,
    experts: B::Experts,
    recurrence: Recurrence<B::Vector>,
    norm: B::Vector,
    head_norms: [B::Vector; 2],
    sinks: B::Vector,
    ropes: [RopeTable<B::Vector>; 1],
    page_table: PageTable,
    cache: B::Pages,
}

fn low_rank(seed: u64, outputs: Range<usize>) -> Option<LowRank> {
    let matrix =
        |seed, rows, columns| LowRank::in_blocks(&tensor(Dtype::F16, seed, rows, columns).view().values(), columns);
    let part = LowRankPart { ranks: 0..RANK, up: matrix(seed, outputs.len(), RANK), outputs };
    Some(LowRank { inputs: HIDDEN, down: matrix(seed + 1, RANK, HIDDEN), parts: vec![part] })
}

impl<B: Backend> Sample<B> {
    fn new(backend: &mut B, case: Case) -> Result<Self> {
        let Case { dtype, kv_dtype, activation } = case;
        let matrix = |backend: &mut B, seed, rows, columns| {
            backend.load_matrix(&[tensor(dtype, seed, rows, columns).view()], None)
        };
        let vector = |backend: &mut B, seed, count, middle: f32| {
            backend.load_vector(values(seed, count).map(|value| middle + value / 2.0).collect())
        };
        let mut all = Vec::new();
        for seed in (100..).step_by(4).take(EXPERTS) {
            let [gate, up] = [seed, seed + 1].map(|seed| tensor(dtype, seed, INTERMEDIATE, HIDDEN));
            let biases = Some([seed, seed + 1].map(|seed| values(seed, INTERMEDIATE).collect()));
            all.push(Expert {
                gate_and_up: backend.load_gated_matrix(
                    [gate.view(), up.view()],
                    Gating { activation, biases },
                    None,
                )?,
                down: matrix(backend, seed + 2, HIDDEN, INTERMEDIATE)?,
                down_bias: Some(vector(backend, seed + 3, HIDDEN, 0.0)?),
            });
        }
        let needs = CacheNeeds { hidden: HIDDEN, attention: vec![(HEADS, None)], recurrent: vec![DELTA] };
        let format = PageFormat::new(&needs, kv_dtype, 0);
        let [gate, up] = [13, 14].map(|seed| tensor(dtype, seed, HIDDEN, HIDDEN));
        Ok(Self {
            case,
            gated: backend.load_gated_matrix([gate.view(), up.view()], Gating { activation, biases: None }, None)?,
            adapter: backend.load_adapter(vec![low_rank(15, 5..HEADS.qkv_width()), low_rank(17, 0..2 * HIDDEN)])?,
            matrices: [
                matrix(backend, 0, VOCABULARY, HIDDEN)?,
                matrix(backend, 1, HEADS.qkv_width(), HIDDEN)?,
                matrix(backend, 2, HIDDEN, HEADS.query_width())?,
                matrix(backend, 3, DELTA.input_width(), HIDDEN)?,
                matrix(backend, 4, EXPERTS, HIDDEN)?,
            ],
            // Each row is routed to every expert, so that a near tie can't make the GPU and the CPU choose differently.
            experts: backend.load_experts(Experts { all, per_row: EXPERTS, renormalizes: true, scales: None })?,
            recurrence: Recurrence {
                layer: 0,
                convolution: vector(backend, 5, DELTA.taps * DELTA.channels(), 0.5)?,
                decay_rates: vector(backend, 6, DELTA.value_heads, -0.6)?,
                decay_biases: vector(backend, 7, DELTA.value_heads, -1.0)?,
            },
            norm: vector(backend, 8, HIDDEN, 1.0)?,
            head_norms: [vector(backend, 9, HEADS.head_dim, 1.0)?, vector(backend, 10, HEADS.head_dim, 1.0)?],
            sinks: vector(backend, 11, HEADS.query_heads, 3.0)?,
            ropes: [RopeTable {
                layout: Default::default(),
                frequencies: vector(backend, 12, HEADS.head_dim / 2 - 1, 1.0)?,
                long_frequencies: None,
                magnitude: 1.1,
            }],
            page_table: PageTable::consecutive(&format.groups, 0, TOKENS),
            cache: backend.new_pages(&format, format.groups.pages_for(TOKENS))?,
        })
    }

    /// Runs the tokens through the layer in `chunks`, and returns the last rows of logits. `inspect` gets the name and
    /// the result of each op in the layer.
    fn feed(
        mut self,
        backend: &mut B,
        chunks: &[usize],
        mut inspect: impl FnMut(&mut B, &'static str, &B::Rows) -> Result<()>,
    ) -> Result<Vec<f32>> {
        let [table, qkv, out, mixer, router] = &self.matrices;
        let Self { ref experts, ref norm, ref head_norms, .. } = self;
        let page_table = &mut self.page_table;
        let cache = &mut self.cache;
        let [residual, first, second, third] = &mut <[B::Rows; 4]>::default();
        let mut batch = Batch::default();
        let mut start = 0;
        for &chunk in chunks {
            batch.clear();
            page_table.state.position = start;
            page_table.state.committed = start + chunk;
            let tokens = (start..start + chunk).map(|position| (position * 7 % VOCABULARY) as u32);
            batch.push_paged(tokens, start, page_table, HEAD_ROWS);
            let adapted = Vec::from_iter((0..chunk).filter(|row| (start + row) % 3 == 0));
            let groups = &[AdaptedRows { adapter: &self.adapter, rows: &adapted }];
            backend.begin_pass(&batch, &self.ropes);
            backend.embed(table, batch.tokens(), residual);
            inspect(backend, "the embedding", residual)?;

            backend.rms_norm(residual, norm, 1e-5, first);
            inspect(backend, "the norm", first)?;
            backend.project_adapted(first, qkv, Adaptation { groups, product: 0 }, false, second);
            inspect(backend, "an adapted projection", second)?;
            let attention = AttentionOp {
                layer: 0,
                stores_keys: true,
                attention_mask: Some(AttentionMask::causal(70)),
                rope: Some(0),
                head_norms: Some(head_norms),
                epsilon: 1e-5,
                score_divisor: 2.5,
                sinks: Some(&self.sinks),
            };
            backend.attend(attention, &batch, second, cache, first);
            inspect(backend, "attention", first)?;
            backend.project_onto(first, out, residual);
            inspect(backend, "the output projection", residual)?;
            backend.add_bias(residual, norm);
            backend.rms_norm_columns(residual, 4..4 + 2 * HEADS.head_dim, &head_norms[0], 1e-5);
            inspect(backend, "a bias and head norms", residual)?;

            backend.project(residual, mixer, first);
            backend.gated_delta_rule(&self.recurrence, &batch, first, cache, second);
            inspect(backend, RECURRENCE, second)?;
            backend.multiply_rows(second, first, 3..3 + DELTA.value_width(), Pointwise::Silu);
            backend.add_rows(residual, second);
            inspect(backend, "the output gate", residual)?;

            backend.rms_norm(residual, norm, 1e-5, first);
            backend.project(first, router, second);
            backend.mix_experts(experts, second, first, third);
            inspect(backend, "the experts", third)?;
            backend.add_rows(residual, third);
            backend.project_adapted(first, &self.gated, Adaptation { groups, product: 1 }, false, third);
            inspect(backend, "an adapted gate", third)?;
            backend.add_rows(residual, third);

            backend.store_states(residual, &batch, cache);
            backend.load_states(cache, batch.head_slots(), first);
            backend.project(first, table, second);
            backend.map_rows(second, Pointwise::SoftCap(8.0));
            backend.end_pass();
            start += chunk;
        }
        Ok(backend.stage_rows(second)?.to_vec())
    }

    /// Returns the result of each op for all rows, and then the logits. `take_kernels` returns the kernels
    /// that were launched since its last call.
    fn trace(
        self,
        backend: &mut B,
        chunks: &[usize],
        take_kernels: impl Fn(&mut B) -> Vec<&'static str>,
    ) -> Result<Vec<Output>> {
        let Case { dtype, kv_dtype, .. } = self.case;
        let types = format!("{dtype:?} weights and an {kv_dtype:?} cache");
        let mut ops: IndexMap<_, (IndexSet<_>, Vec<f32>)> = IndexMap::new();
        take_kernels(backend);
        let logits = self.feed(backend, chunks, |backend, name, rows| {
            let (kernels, values) = ops.entry(name).or_default();
            kernels.extend(take_kernels(backend));
            values.extend(backend.stage_rows(rows)?);
            Ok(())
        })?;
        let mut outputs = Vec::new();
        for (name, (kernels, values)) in ops {
            let origin = format!("{name} ({}) with {types}", Vec::from_iter(kernels).join(", "));
            outputs.push(Output { origin, width: values.len() / TOKENS, values });
        }
        let origin = format!("the head (move_states, a matmul, update_rows) with {types}");
        outputs.push(Output { origin, width: VOCABULARY, values: logits });
        Ok(outputs)
    }
}

/// Each run gets a new sample, so that it can't inherit the right keys and values from the run before.
fn check_case(backend: &mut CudaBackend, cpu: &mut CpuBackend, case: Case, tolerance: f64) -> Result<()> {
    let take_kernels = |backend: &mut CudaBackend| backend.stream.launched.replace(Vec::new()).unwrap_or_default();
    let on_cpu = Sample::new(cpu, case)?.trace(cpu, &[TOKENS], |_| Vec::new())?;
    let whole = Sample::new(backend, case)?.trace(backend, &[TOKENS], take_kernels)?;
    for (found, wanted) in whole.iter().zip(on_cpu) {
        // The recurrence normalizes short vectors, which magnifies the error in its input.
        let tolerance = if found.origin.starts_with(RECURRENCE) { 5.0 * tolerance } else { tolerance };
        found.require_near(&Vec::from_iter(wanted.values.into_iter().map(f64::from)), tolerance, "the CPU")?;
    }

    // Reading each op's result keeps the kernels apart. Without that, they overlap and are replayed as in a real step.
    let values = Sample::new(backend, case)?.feed(backend, &CHUNKS, |_, _, _| Ok(()))?;
    let logits = &whole.last().expect("a trace ends with the logits").values;
    if values == *logits {
        return Ok(());
    }
    let chunked = Sample::new(backend, case)?.trace(backend, &CHUNKS, take_kernels)?;
    for (found, wanted) in chunked.iter().zip(&whole) {
        found.require_same(&wanted.values, "one batch of all rows")?;
    }
    let origin = "a layer whose kernels overlap or are replayed".to_owned();
    Output { origin, width: VOCABULARY, values }.require_same(logits, "one kernel at a time")
}

pub fn check(backend: &mut CudaBackend, cpu: &mut CpuBackend, arithmetic: Arithmetic) -> Result<()> {
    // The GPU and the CPU round a few values differently when they store a 16-bit cache. With a 32-bit cache, the
    // tolerance is tight enough to notice a lost rounding residual.
    let [narrow_tolerance, wide_tolerance] = if arithmetic == Arithmetic::Exact { [2e-3, 2e-5] } else { [1e-2; 2] };
    let clamped = Activation::ClampedSilu { alpha: 1.7, limit: 2.0 };
    let narrow = Case { dtype: Dtype::Bf16, kv_dtype: KvDtype::F16, activation: clamped };
    let wide = Case { dtype: Dtype::F16, kv_dtype: KvDtype::F32, activation: Activation::Gelu };
    check_case(backend, cpu, narrow, narrow_tolerance)?;
    check_case(backend, cpu, wide, wide_tolerance)?;
    backend.stream.launched = None;
    Ok(())
}
