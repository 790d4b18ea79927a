//! Before anything is served, every kernel runs on made-up data and is held against the CPU back end.

use std::sync::Arc;

use crate::backend::cpu::{CpuBackend, Isa, SamplerWorker};
use crate::backend::{AttentionOp, Backend, BackendError, Result, RopeTable};
use crate::sampling::{
    LogprobCollector, LogprobMode, LogprobSpec, RowLayout, RowSampler, SamplingParams, Verdict, Verification,
};
use crate::tensor::{
    Batch, CacheNeeds, Dtype, Encoding, Gating, HeadShape, KvDtype, PAGE_TOKENS, PageFormat, PageId, StoredTensor,
};

const HIDDEN: usize = 20;
const HEADS: HeadShape = HeadShape { query_heads: 2, kv_heads: 1, head_dim: 8 };
/// The second chunking feeds the same tokens as the first. Together they use every variant of the matmul and a graph.
const CHUNKINGS: [&[usize]; 2] = [&[100], &[70, 12, 12, 2, 2, 2]];
const TOKENS: usize = 100;
/// This many of the last rows go through the head.
const HEAD_ROWS: usize = 2;
/// Among the same values of a 16-bit cache, a few are rounded the other way.
const TOLERANCE: f32 = 5e-3;

/// Yields values from -1 to 1 that are exact in 16 bits.
fn values(seed: u64, count: usize) -> impl Iterator<Item = f32> {
    (0..count as u64)
        .map(move |index| f32::from(xxhash_rust::xxh3::xxh3_64_with_seed(&index.to_le_bytes(), seed) as i8) / 128.0)
}

/// One layer of a decoder, with all its options.
struct Sample<B: Backend> {
    /// The embedding and head, then the projections in the order of their use.
    matrices: [B::Matrix; 5],
    norm: B::Vector,
    head_norms: [B::Vector; 2],
    ropes: [RopeTable<B::Vector>; 1],
    cache: B::Pages,
    rows: [B::Rows; 3],
    logits: B::Logits,
}

impl<B: Backend> Sample<B> {
    fn new(backend: &mut B, dtype: Dtype, kv_dtype: KvDtype, stride: usize) -> Result<Self> {
        let narrow = |value| {
            if dtype == Dtype::Bf16 {
                half::bf16::from_f32(value).to_bits()
            } else {
                half::f16::from_f32(value).to_bits()
            }
        };
        let shapes = [
            (stride, HIDDEN),
            (HEADS.qkv_width(), HIDDEN),
            (HIDDEN, HEADS.query_width()),
            (12, HIDDEN),
            (12, HIDDEN),
            (HIDDEN, 12),
        ];
        let bytes = |(seed, (rows, columns))| {
            values(seed, rows * columns).flat_map(|value| narrow(value / 2.0).to_le_bytes()).collect()
        };
        let bytes: Vec<Vec<u8>> = (0..).zip(shapes).map(bytes).collect();
        let [table, qkv, out, gate, up, down] = std::array::from_fn(|index| {
            StoredTensor::new(Encoding::Float(dtype), shapes[index].0, shapes[index].1, &bytes[index])
        });
        let needs = CacheNeeds { hidden: HIDDEN, attention: vec![(HEADS, None)], recurrent: Vec::new() };
        let mut vector =
            |seed, count| backend.load_vector(values(seed, count).map(|value| 1.0 + value / 2.0).collect());
        Ok(Self {
            norm: vector(6, HIDDEN)?,
            head_norms: [vector(7, HEADS.head_dim)?, vector(8, HEADS.head_dim)?],
            ropes: [RopeTable { frequencies: vector(9, HEADS.head_dim / 2)?, magnitude: 1.0 }],
            matrices: [
                backend.load_matrix(&[table], None)?,
                backend.load_matrix(&[qkv], None)?,
                backend.load_matrix(&[out], None)?,
                backend.load_gated_matrix([gate, up], Gating::default(), None)?,
                backend.load_matrix(&[down], None)?,
            ],
            cache: backend.new_pages(&PageFormat::new(&needs, kv_dtype, 0), 8)?,
            rows: Default::default(),
            logits: Default::default(),
        })
    }

    /// Returns the last rows of logits, which also stay in `self.logits`.
    fn feed(&mut self, backend: &mut B, chunks: &[usize], layout: RowLayout) -> Result<Vec<f32>> {
        let Self { matrices: [table, qkv, out, gated, down], norm, head_norms, ropes, cache, rows, logits } = self;
        let ([residual, first, second], mut batch, mut start) = (rows, Batch::default(), 0);
        let pages: Vec<_> = (0..TOKENS.div_ceil(PAGE_TOKENS) as PageId).rev().collect();
        for &chunk in chunks {
            batch.clear();
            batch.push(
                (start..start + chunk).map(|position| position as u32 * 7 % 50),
                start,
                &pages,
                if start + chunk > 96 { HEAD_ROWS } else { 0 },
            );
            backend.begin_pass(&batch, ropes);
            backend.embed(table, batch.tokens(), residual);
            backend.rms_norm(residual, norm, 1e-5, first);
            backend.project(first, qkv, second);
            let attention = AttentionOp {
                layer: 0,
                stores_keys: true,
                window: 70,
                rope: Some(0),
                head_norms: Some(head_norms),
                epsilon: 1e-5,
                score_divisor: (HEADS.head_dim as f32).sqrt(),
                sinks: None,
            };
            backend.attend(attention, &batch, second, cache, first);
            backend.project_onto(first, out, residual);
            backend.add_bias(residual, norm);
            backend.rms_norm_columns(residual, 4..4 + HEADS.head_dim, &head_norms[0], 1e-5);
            backend.project(residual, gated, first);
            backend.project_onto(first, down, residual);
            backend.rms_norm(residual, norm, 1e-5, first);
            backend.add_rows(first, residual);
            backend.store_states(first, &batch, cache);
            backend.load_states(cache, batch.head_slots(), first);
            backend.project_logits(first, table, None, logits);
            start += chunk;
        }
        let (rows, mut bytes) = (backend.stage(logits, layout)?, Vec::new());
        (0..HEAD_ROWS).try_for_each(|row| rows.export_row(row, &mut bytes))?;
        Ok(bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect())
    }
}

fn require(holds: bool, what: &str) -> Result<()> {
    let message = || format!("the start-up check failed, so nothing is served: {what}");
    if holds { Ok(()) } else { Err(BackendError::Device(message())) }
}

/// Holds the device's sampler to the CPU's, on the very same rows.
fn check_sampler<B: Backend>(backend: &mut B, logits: &B::Logits, layout: RowLayout) -> Result<()> {
    let plain = SamplingParams::default;
    let cases = [
        (SamplingParams { temperature: 0.0, ..plain() }, LogprobMode::Raw),
        (
            SamplingParams { seed: 1, repetition_penalty: 1.5, logit_bias: vec![(3, 2.0)], ..plain() },
            LogprobMode::Processed,
        ),
        (
            SamplingParams { seed: 2, temperature: 0.7, min_p: 0.01, top_k: Some(40), top_p: 0.9, ..plain() },
            LogprobMode::Support,
        ),
    ];
    for (row, (params, mode)) in (0..HEAD_ROWS).cycle().zip(cases) {
        let (sampler, mut records) = (RowSampler::new(Arc::new(params), 0, &[3, 4]), Vec::new());
        for on_device in [true, false] {
            let (sampler, verdict) = (&mut sampler.clone(), &mut Verdict::default());
            let mut collector = LogprobCollector::new(LogprobSpec { mode, top: 5, named_ids: vec![3] });
            let mut sequence =
                [Verification { rows: row..row + 1, drafts: &[], sampler, collector: Some(&mut collector), verdict }];
            if on_device {
                backend.decide(logits, layout, &mut sequence)?;
            } else {
                SamplerWorker::default().decide(backend.stage(logits, layout)?, &mut sequence[0]);
            }
            let taken = collector.take(&verdict.tokens).unwrap_or_default().into_iter();
            records.push(
                taken.flat_map(|record| [vec![record.chosen], record.top, record.named].concat()).collect::<Vec<_>>(),
            );
        }
        let agree = records[0].iter().zip(&records[1]).all(|(a, b)| {
            (a.id, a.rank) == (b.id, b.rank) && (a.logprob == b.logprob || (a.logprob - b.logprob).abs() < 1e-5)
        });
        require(agree && records[0].len() == records[1].len(), "the GPU's sampler differs from the CPU's")?;
    }
    Ok(())
}

pub fn run<B: Backend>(backend: &mut B, isa: Isa) -> Result<()> {
    let cpu = &mut CpuBackend::new(isa, 1).map_err(|source| BackendError::Allocation { what: "a thread", source })?;
    // The larger head is sampled by blocks of the largest size.
    for (dtype, kv_dtype, stride) in [(Dtype::Bf16, KvDtype::F16, 16_440), (Dtype::F16, KvDtype::F32, 70)] {
        let layout = RowLayout::new("the start-up check", stride - 5, stride)?;
        let wanted = Sample::new(cpu, dtype, kv_dtype, stride)?.feed(cpu, CHUNKINGS[0], layout)?;
        let mut sample = Sample::new(backend, dtype, kv_dtype, stride)?;
        let (whole, chunked) =
            (sample.feed(backend, CHUNKINGS[0], layout)?, sample.feed(backend, CHUNKINGS[1], layout)?);
        require(
            whole.iter().zip(wanted).all(|(a, b)| (a - b).abs() < TOLERANCE),
            "the GPU's logits differ from the CPU's",
        )?;
        require(whole == chunked, "the GPU's logits depend on how rows are batched")?;
        check_sampler(backend, &sample.logits, layout)?;
    }
    Ok(())
}
