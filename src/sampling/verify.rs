//! One sequence's share of a verify batch: k drafts, k + 1 rows, and row i decides emitted token i.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::collector::{CollectorScratch, LogprobCollector, PromptRow};
use super::rows::{HostLogits, RowError};
use super::sampler::{Check, RowSampler, SamplerScratch};

/// A thread's buffers, and the time that it has spent.
#[derive(Default)]
pub struct VerifyScratch {
    sampler: SamplerScratch,
    collector: CollectorScratch,
    pub times: DecideTimes,
}

impl VerifyScratch {
    pub fn score(&mut self, logits: HostLogits, row: &mut PromptRow) {
        row.score(logits, &mut self.collector);
    }
}

#[derive(Clone, Copy, Default)]
pub struct DecideTimes {
    pub sample: Duration,
    pub logprobs: Duration,
}

#[derive(Default)]
pub struct Verdict {
    /// The kept drafts, then the replacement of the first refused one or the token after the last.
    pub tokens: Vec<u32>,
    pub kept_drafts: usize,
    /// Of the last pick.
    pub lead: f32,
    /// Why the row after `tokens` decided nothing. It doesn't count if the reply ends before it.
    pub fault: Option<RowError>,
}

pub struct Verification<'a> {
    pub rows: Range<usize>,
    pub drafts: &'a [u32],
    pub sampler: &'a mut RowSampler,
    pub collector: Option<&'a mut LogprobCollector>,
    pub verdict: &'a mut Verdict,
}

impl Verification<'_> {
    pub fn run(&mut self, logits: HostLogits, scratch: &mut VerifyScratch) {
        assert_eq!(self.rows.len(), self.drafts.len() + 1);
        *self.verdict = Verdict::default();
        self.verdict.fault = self.decide_rows(logits, scratch).err();
    }

    fn decide_rows(&mut self, logits: HostLogits, scratch: &mut VerifyScratch) -> Result<(), RowError> {
        for (index, row) in self.rows.clone().enumerate() {
            let start = Instant::now();
            let row = logits.row(row)?;
            let (pick, kept) = match self.drafts.get(index) {
                Some(&draft) => match self.sampler.check(row, draft, &mut scratch.sampler)? {
                    Check::Kept(pick) => (pick, true),
                    Check::Replaced(pick) => (pick, false),
                },
                None => (self.sampler.pick(row, &mut scratch.sampler)?, false),
            };
            self.verdict.tokens.push(pick.token);
            self.verdict.lead = pick.lead;
            let picked = Instant::now();
            scratch.times.sample += picked - start;
            if let Some(collector) = &mut self.collector {
                collector.record(&pick, &mut scratch.collector);
                scratch.times.logprobs += picked.elapsed();
            }
            if !kept {
                break;
            }
            self.verdict.kept_drafts += 1;
        }
        Ok(())
    }
}
