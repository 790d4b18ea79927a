//! Checks the device's sampler against the CPU's, on the same rows of logits.

use std::sync::Arc;

use super::comparison::{NAME, failure};
use super::sample_data::tensor;
use crate::backend::cpu::SamplerWorker;
use crate::backend::{Backend, Result};
use crate::sampling::{
    Alternative, LogprobCollector, LogprobMode, LogprobSpec, RowLayout, RowSampler, SamplingParams, Verification,
    VerifyResult,
};
use crate::tensor::{Dtype, Pointwise, Quantization};

const ROWS: usize = 2;
/// The first stride is long enough that the sampling kernels use their largest block size.
const STRIDES: [usize; 2] = [16_440, 70];

pub fn check<B: Backend>(backend: &mut B) -> Result<()> {
    let mut rows = B::Rows::default();
    let mut logits = B::Logits::default();
    let first = tensor(Dtype::F16, 1, ROWS, 20);
    let head = tensor(Dtype::F16, 2, STRIDES[0], 20);
    let first = backend.load_matrix(&[first.view()], None)?;
    for stride in STRIDES {
        let head = backend.load_matrix(&[head.view().slice(0..stride)], Some(Quantization::Q4_0))?;
        backend.embed(&first, &Vec::from_iter(0..ROWS as u32), &mut rows);
        backend.map_rows(&mut rows, Pointwise::Scale(4.0));
        backend.project_logits(&rows, &head, None, &mut logits);
        check_rows(backend, &logits, RowLayout::new(NAME, stride - 5, stride)?)?;
    }
    Ok(())
}

fn check_rows<B: Backend>(backend: &mut B, logits: &B::Logits, layout: RowLayout) -> Result<()> {
    let plain = SamplingParams::default;
    let cases = [
        (SamplingParams { temperature: 0.0, ..plain() }, LogprobMode::Raw),
        (
            SamplingParams { seed: 1, repetition_penalty: 1.5, logit_bias: vec![(3, 2.0)], ..plain() },
            LogprobMode::Processed,
        ),
        (
            SamplingParams { seed: 2, temperature: 0.7, min_p: 0.01, top_k: Some(40), top_p: 0.9, ..plain() },
            LogprobMode::Support { with_logprobs: true },
        ),
    ];
    for (row, (params, mode)) in (0..ROWS).cycle().zip(cases) {
        let sampler = RowSampler::new(Arc::new(params), 0, &[3, 4]);
        let mut records = Vec::new();
        for on_device in [true, false] {
            let sampler = &mut sampler.clone();
            let verify_result = &mut VerifyResult::default();
            let mut collector =
                LogprobCollector::new(LogprobSpec { mode, top: 5, named_ids: vec![3], with_entropy: true });
            let mut sequence = [Verification {
                rows: row..row + 1,
                drafts: &[],
                sampler,
                collector: Some(&mut collector),
                verify_result,
            }];
            if on_device {
                backend.sample(logits, layout, &mut sequence)?;
            } else {
                SamplerWorker::default().sample(backend.stage(logits, layout)?, &mut sequence[0]);
            }
            let taken = collector.take(&verify_result.tokens).unwrap_or_default().into_iter();
            let entries = taken.flat_map(|record| {
                let support = record.support.map(|support| support.ranked()).unwrap_or_default();
                // The entropy is compared like a logprob.
                let entropy = Alternative { logprob: record.entropy.unwrap_or(f32::NAN), ..record.chosen };
                [vec![record.chosen, entropy], record.top, record.named, support].concat()
            });
            records.push(entries.collect::<Vec<_>>());
        }
        require_agreement(&records[0], &records[1], row)?;
    }
    Ok(())
}

/// The first entry is the sampled token, which comes from `pick`. The logprobs and the other entries come from `report`.
fn require_agreement(found: &[Alternative], wanted: &[Alternative], row: usize) -> Result<()> {
    for index in 0..found.len().max(wanted.len()) {
        let found = found.get(index);
        let wanted = wanted.get(index);
        let agree = found.zip(wanted).is_some_and(|(a, b)| {
            (a.id, a.rank) == (b.id, b.rank) && (a.logprob == b.logprob || (a.logprob - b.logprob).abs() < 1e-5)
        });
        if !agree {
            let cause =
                format!("pick and report give {found:?} at row {row}, entry {index}, where the CPU gives {wanted:?}");
            return Err(failure(&cause));
        }
    }
    Ok(())
}
