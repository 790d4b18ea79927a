//! Drives a back end that samples all of a step's rows in one call, as a GPU does.
//!
//! The back end picks a token from every row at once, assuming for each row that the drafts before it are accepted.
//! [`Verification::run`] then takes the picks up to the first rejected draft. Logprobs are computed only for those
//! rows.

use std::sync::Arc;
use std::time::Instant;

use super::edits::RowEdits;
use super::layout::RowError;
use super::noise::NoiseKey;
use super::params::SamplingParams;
use super::report::{Report, ReportJob};
use super::sampler::{Pick, RowSampler};
use super::verify::{SampleTimes, Verification};

pub struct PickJob {
    pub row: usize,
    pub params: Arc<SamplingParams>,
    pub edits: RowEdits,
    pub noise_key: NoiseKey,
    /// The limit to which the pick's lead is measured. See [`RowSampler::max_lead`].
    pub max_lead: Option<f32>,
}

pub struct DevicePick {
    pub pick: Pick,
    /// The lowest logit that passed the cutoffs.
    pub floor: f32,
    /// The number of logits that are at least `floor`.
    pub survivors: usize,
}

pub struct DeviceReportJob<'a> {
    pub job: ReportJob<'a>,
    pub row: usize,
    /// The index of the row's job in the last call of [`BatchedRows::pick`], and that job's result. It is `None` for a
    /// prompt row.
    pub picked: Option<(usize, &'a DevicePick)>,
}

/// A batch of logits that stays in a device's memory.
pub trait BatchedRows {
    type Error;

    fn vocabulary(&self) -> usize;
    fn pick(&mut self, jobs: &[PickJob]) -> Result<Vec<Result<DevicePick, RowError>>, Self::Error>;
    fn report(&mut self, jobs: &[DeviceReportJob]) -> Result<Vec<Report>, Self::Error>;
}

/// Adds a job for each row that verification could reach. On an error, the jobs of the earlier rows stay, and the error
/// says why the next row has no job.
fn add_pick_jobs(sequence: &mut Verification, vocabulary: usize, jobs: &mut Vec<PickJob>) -> Result<(), RowError> {
    // A copy of the sampler advances through the drafts. Dropping it rolls the grammar and the penalties back.
    let mut ahead: Option<RowSampler> = None;
    for (index, row) in sequence.rows.clone().enumerate() {
        let sampler = ahead.as_mut().unwrap_or(sequence.sampler);
        let mut edits = RowEdits::default();
        sampler.next_edits(vocabulary, &mut edits)?;
        let draft = sequence.drafts.get(index).filter(|&&draft| !edits.masks(draft));
        let params = Arc::clone(sampler.params());
        let noise_key = sampler.noise_key();
        let max_lead = sampler.max_lead();
        jobs.push(PickJob { row, params, edits, noise_key, max_lead });
        let Some(&draft) = draft else { break };
        ahead.get_or_insert_with(|| sequence.sampler.clone()).advance(draft);
    }
    Ok(())
}

pub fn sample_batched<R: BatchedRows>(rows: &mut R, sequences: &mut [Verification]) -> Result<SampleTimes, R::Error> {
    let start = Instant::now();
    let mut jobs = Vec::new();
    let mut planned = Vec::new();
    for sequence in &mut *sequences {
        let first = jobs.len();
        let began = Instant::now();
        let fault = add_pick_jobs(sequence, rows.vocabulary(), &mut jobs).err();
        planned.push((first..jobs.len(), fault, began.elapsed()));
    }
    let picks = rows.pick(&jobs)?;
    for (sequence, (own_jobs, fault, planning_time)) in sequences.iter_mut().zip(&planned) {
        let mut own_picks = picks[own_jobs.clone()].iter();
        sequence.run(|_, _, _| match own_picks.next() {
            Some(picked) => picked.as_ref().map(|picked| picked.pick).map_err(RowError::clone),
            None => Err(fault.clone().expect("without a fault, jobs end only at a draft that can't be picked")),
        });
        sequence.verify_result.time += *planning_time;
    }
    let sample = start.elapsed();

    let mut report_jobs = Vec::new();
    for (sequence, (own_jobs, ..)) in sequences.iter().zip(&planned) {
        let Some(collector) = &sequence.collector else { continue };
        for (index, &token) in own_jobs.clone().zip(&sequence.verify_result.tokens) {
            let job = collector.job(token, sequence.sampler.params());
            let picked = picks[index].as_ref().ok();
            report_jobs.push(DeviceReportJob {
                job,
                row: jobs[index].row,
                picked: picked.map(|picked| (index, picked)),
            });
        }
    }
    let mut reports = rows.report(&report_jobs)?.into_iter();
    for Verification { collector, verify_result, sampler, .. } in sequences {
        let Some(collector) = collector else { continue };
        for (&token, report) in verify_result.tokens.iter().zip(&mut reports) {
            collector.record(token, sampler.params(), report);
        }
    }
    Ok(SampleTimes { sample, logprobs: start.elapsed() - sample })
}
