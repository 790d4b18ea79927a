//! Checks that a synthetic layer with every kind of op gives logits close to the CPU's, and gives the same bits however
//! its rows are batched.

use std::ops::Range;

use super::sample_data::{NAME, on_host, require, require_near, tensor, values};
use crate::backend::cpu::CpuBackend;
use crate::backend::{Adaptation, AdaptedRows, AttentionOp, Backend, Expert, Experts, Recurrence, Result, RopeTable};
use crate::sampling::RowLayout;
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
/// Both chunkings feed the same tokens. The second also covers padding rows, split-KV attention and graph replay.
const CHUNKINGS: [&[usize]; 2] = [&[TOKENS], &[59, 12, 2, 2, 2, 2]];
const TOKENS: usize = 79;
/// This many of the last rows go through the head.
const HEAD_ROWS: usize = 2;

struct Sample<B: Backend> {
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
    fn new(backend: &mut B, dtype: Dtype, kv_dtype: KvDtype, activation: Activation) -> Result<Self> {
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
                frequencies: vector(backend, 12, HEADS.head_dim / 2 - 1, 1.0)?,
                long_frequencies: None,
                magnitude: 1.1,
            }],
            page_table: PageTable::consecutive(&format.groups, 0, TOKENS),
            cache: backend.new_pages(&format, format.groups.pages_for(TOKENS))?,
        })
    }

    /// Runs the tokens through the layer in `chunks`, and returns the last rows of logits.
    fn feed(&mut self, backend: &mut B, chunks: &[usize]) -> Result<Vec<f32>> {
        let Self { matrices: [table, qkv, out, mixer, router], experts, norm, head_norms, page_table, cache, .. } =
            self;
        let ([residual, first, second, third], logits) = &mut <([B::Rows; 4], B::Logits)>::default();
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

            backend.rms_norm(residual, norm, 1e-5, first);
            backend.project_adapted(first, qkv, Adaptation { groups, product: 0 }, false, second);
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
            backend.project_onto(first, out, residual);
            backend.add_bias(residual, norm);
            backend.rms_norm_columns(residual, 4..4 + 2 * HEADS.head_dim, &head_norms[0], 1e-5);

            backend.project(residual, mixer, first);
            backend.gated_delta_rule(&self.recurrence, &batch, first, cache, second);
            backend.multiply_rows(second, first, 3..3 + DELTA.value_width(), Pointwise::Silu);
            backend.add_rows(residual, second);

            backend.rms_norm(residual, norm, 1e-5, first);
            backend.project(first, router, second);
            backend.mix_experts(experts, second, first, third);
            backend.add_rows(residual, third);
            backend.project_adapted(first, &self.gated, Adaptation { groups, product: 1 }, false, third);
            backend.add_rows(residual, third);

            backend.store_states(residual, &batch, cache);
            backend.load_states(cache, batch.head_slots(), first);
            backend.project_logits(first, table, Some(Pointwise::SoftCap(8.0)), logits);
            start += chunk;
        }
        on_host(backend, logits, RowLayout::new(NAME, VOCABULARY, VOCABULARY)?, HEAD_ROWS)
    }
}

pub fn check<B: Backend>(backend: &mut B, cpu: &mut CpuBackend, arithmetic: Arithmetic) -> Result<()> {
    // The tolerance allows for a few values that the GPU and the CPU round differently when they store a 16-bit cache.
    let tolerance = if arithmetic == Arithmetic::Exact { 5e-3 } else { 3e-2 };
    let clamped = Activation::ClampedSilu { alpha: 1.7, limit: 2.0 };
    for (dtype, kv_dtype, activation) in
        [(Dtype::Bf16, KvDtype::F16, clamped), (Dtype::F16, KvDtype::F32, Activation::Gelu)]
    {
        let wanted = Sample::new(cpu, dtype, kv_dtype, activation)?.feed(cpu, CHUNKINGS[0])?;
        let mut sample = Sample::new(backend, dtype, kv_dtype, activation)?;
        let whole = sample.feed(backend, CHUNKINGS[0])?;
        let chunked = sample.feed(backend, CHUNKINGS[1])?;
        require_near(&whole, &wanted, tolerance, "the GPU's logits differ from the CPU's")?;
        require(whole == chunked, "the GPU's logits depend on how rows are batched")?;
    }
    Ok(())
}
