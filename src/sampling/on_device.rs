//! Sampling and logprobs for rows that stay on a device.
//!
//! A device picks from all of a step's rows at once, each as if the drafts before it were kept. Where one wasn't, the picks
//! after it are dropped, and only rows that decided a token are reported on.

use std::sync::Arc;
use std::time::Instant;

use super::collector::{Alternative, LogprobMode, LogprobSpec, PromptRow, TokenLogprobs};
use super::edits::RowEdits;
use super::params::SamplingParams;
use super::rows::RowError;
use super::sampler::{MAX_LEAD, RowSampler};
use super::verify::{DecideTimes, Verdict, Verification};
use crate::kernels::Ranked;

pub struct PickJob {
    pub row: usize,
    pub params: Arc<SamplingParams>,
    pub edits: RowEdits,
    pub noise_key: [u8; 32],
    /// None if the lead isn't wanted.
    pub most_lead: Option<f32>,
}

pub struct Picked {
    pub token: u32,
    pub lead: f32,
    /// The lowest logit that passed the cutoffs, and how many reach it.
    pub floor: f32,
    pub survivors: usize,
}

#[derive(Clone, Copy)]
pub enum Source {
    Row(usize),
    /// The row of the last call's pick job at this index, after its edits.
    Edited(usize),
}

/// About the softmax, at `temperature`, of the logits that reach `floor`.
pub struct ReportJob<'a> {
    pub source: Source,
    pub token: u32,
    pub temperature: f32,
    pub floor: f32,
    pub top: usize,
    pub named_ids: &'a [u32],
}

pub struct Report {
    pub peak: f32,
    /// Of the softmax's numerators.
    pub total: f64,
    /// Logits, each with the number that reach it.
    pub chosen: (f32, u32),
    pub named: Vec<(f32, u32)>,
    /// In any order.
    pub top: Vec<Ranked>,
}

/// One batch of rows.
pub trait RowDevice {
    type Error;

    fn vocabulary(&self) -> usize;
    fn pick(&mut self, jobs: &[PickJob]) -> Result<Vec<Result<Picked, RowError>>, Self::Error>;
    fn report(&mut self, jobs: &[ReportJob]) -> Result<Vec<Report>, Self::Error>;
}

impl<'a> ReportJob<'a> {
    fn whole(source: Source, token: u32, spec: &'a LogprobSpec) -> Self {
        Self { source, token, temperature: 1.0, floor: f32::MIN, top: spec.top, named_ids: &spec.named_ids }
    }

    fn of_pick(index: usize, job: &PickJob, picked: &Picked, spec: &'a LogprobSpec) -> Self {
        let is_raw = spec.mode == LogprobMode::Raw;
        let source = if is_raw || job.edits.is_empty() { Source::Row(job.row) } else { Source::Edited(index) };
        let (whole, &Picked { floor, survivors, .. }) = (Self::whole(source, picked.token, spec), picked);
        match (spec.mode, job.params.temperature) {
            (LogprobMode::Raw, _) | (LogprobMode::Processed, 0.0) => whole,
            (LogprobMode::Support, 0.0) => Self { top: 1, ..whole },
            (LogprobMode::Processed, temperature) => Self { temperature, floor, ..whole },
            (LogprobMode::Support, temperature) => Self { temperature, floor, top: survivors, ..whole },
        }
    }

    /// With `is_certain`, all mass is on the chosen token.
    fn logprobs(&self, mut report: Report, is_certain: bool) -> TokenLogprobs {
        let log_total = if is_certain { 0.0 } else { libm::log(report.total) };
        let entry = |id: u32, (logit, rank): (f32, u32)| {
            let logprob = (f64::from(logit) - f64::from(report.peak)) / f64::from(self.temperature) - log_total;
            let is_possible = logit >= self.floor && (!is_certain || id == self.token);
            Alternative { id, logprob: if is_possible { logprob as f32 } else { f32::NEG_INFINITY }, rank }
        };
        report.top.sort_unstable_by_key(Ranked::order);
        TokenLogprobs {
            chosen: entry(self.token, report.chosen),
            top: report.top.iter().zip(1..).map(|(&Ranked { id, value }, rank)| entry(id, (value, rank))).collect(),
            named: self.named_ids.iter().zip(&report.named).map(|(&id, &ranked)| entry(id, ranked)).collect(),
        }
    }
}

/// Adds a job for each row that the sequence could reach. The error is why the row after those has none.
fn plan(sequence: &mut Verification, vocabulary: usize, jobs: &mut Vec<PickJob>) -> Result<(), RowError> {
    assert_eq!(sequence.rows.len(), sequence.drafts.len() + 1);
    // A copy goes ahead through the drafts. Dropping it rolls the grammar and the penalties back.
    let mut ahead: Option<RowSampler> = None;
    for (index, row) in sequence.rows.clone().enumerate() {
        let sampler = ahead.as_mut().unwrap_or(sequence.sampler);
        let mut edits = RowEdits::default();
        sampler.next_edits(vocabulary, &mut edits)?;
        let draft = sequence.drafts.get(index).filter(|&&draft| !edits.masks(draft));
        let (params, most_lead) = (Arc::clone(&sampler.params), sampler.measures_lead.then_some(MAX_LEAD));
        jobs.push(PickJob { row, params, edits, noise_key: sampler.key.bytes(), most_lead });
        let Some(&draft) = draft else { break };
        ahead.get_or_insert_with(|| sequence.sampler.clone()).advance(draft);
    }
    Ok(())
}

pub fn decide_on<D: RowDevice>(device: &mut D, sequences: &mut [Verification]) -> Result<DecideTimes, D::Error> {
    let (start, mut jobs) = (Instant::now(), Vec::new());
    let planned = |sequence: &mut Verification| {
        let (first, fault) = (jobs.len(), plan(sequence, device.vocabulary(), &mut jobs).err());
        (first..jobs.len(), fault)
    };
    let plans: Vec<_> = sequences.iter_mut().map(planned).collect();
    let picks = device.pick(&jobs)?;

    let mut deciding = Vec::new();
    for (number, (sequence, (own_jobs, fault))) in sequences.iter_mut().zip(plans).enumerate() {
        let verdict = &mut *sequence.verdict;
        *verdict = Verdict { fault, ..Verdict::default() };
        for index in own_jobs {
            let picked = match &picks[index] {
                Ok(picked) => picked,
                Err(fault) => {
                    verdict.fault = Some(fault.clone());
                    break;
                }
            };
            sequence.sampler.advance(picked.token);
            verdict.tokens.push(picked.token);
            verdict.lead = picked.lead;
            deciding.push((number, index, picked));
            if sequence.drafts.get(verdict.kept_drafts) != Some(&picked.token) {
                verdict.fault = None;
                break;
            }
            verdict.kept_drafts += 1;
        }
    }
    let sample = start.elapsed();

    let asked = |&(number, index, picked): &(usize, usize, &Picked)| {
        let spec = &sequences[number].collector.as_ref()?.spec;
        let is_certain = spec.mode == LogprobMode::Support && jobs[index].params.is_greedy();
        Some((ReportJob::of_pick(index, &jobs[index], picked, spec), (number, is_certain)))
    };
    let (asked, owners): (Vec<_>, Vec<_>) = deciding.iter().filter_map(asked).unzip();
    let reports = asked.iter().zip(device.report(&asked)?).zip(owners);
    let records: Vec<_> =
        reports.map(|((job, report), (number, is_certain))| (number, job.logprobs(report, is_certain))).collect();
    for (number, record) in records {
        sequences[number].collector.as_mut().expect("only those that collect asked").records.push(record);
    }
    Ok(DecideTimes { sample, logprobs: start.elapsed() - sample })
}

pub fn score_on<D: RowDevice>(device: &mut D, rows: &mut [PromptRow]) -> Result<(), D::Error> {
    let jobs: Vec<_> = rows.iter().map(|row| ReportJob::whole(Source::Row(row.row), row.token, &row.spec)).collect();
    let record = |(job, report): (&ReportJob, Report)| {
        if report.peak.is_finite() { Ok(job.logprobs(report, false)) } else { Err(RowError::NotFinite) }
    };
    let records: Vec<_> = jobs.iter().zip(device.report(&jobs)?).map(record).collect();
    rows.iter_mut().zip(records).for_each(|(row, record)| row.logprobs = Some(record));
    Ok(())
}
