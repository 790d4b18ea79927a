//! One thread's part in sampling or scoring a batch of rows.

use std::time::Instant;

use super::pick::{PickScratch, pick};
use super::report::ReportScratch;
use super::rows::HostLogits;
use crate::sampling::{PromptRow, SampleTimes, Verification};

/// Holds a thread's buffers, and the time that it has spent.
#[derive(Default)]
pub struct SamplerWorker {
    picking: PickScratch,
    reporting: ReportScratch,
    pub times: SampleTimes,
}

impl SamplerWorker {
    /// Picks a sequence's tokens. A row's logprobs are computed right after its pick, while it is still cached.
    pub fn sample(&mut self, logits: HostLogits, sequence: &mut Verification) {
        sequence.run(|row, sampler, collector| {
            let start = Instant::now();
            let picked = pick(sampler, logits.row(row)?, &mut self.picking)?;
            let picked_at = Instant::now();
            self.times.sample += picked_at - start;
            if let Some(collector) = collector {
                let token = picked.pick.token;
                let params = sampler.params();
                let report = self.reporting.report_pick(&picked, &collector.job(token, params));
                collector.record(token, params, report);
                self.times.logprobs += picked_at.elapsed();
            }
            Ok(picked.pick)
        });
    }

    pub fn score(&mut self, logits: HostLogits, prompt_row: &mut PromptRow) {
        let report = logits.row(prompt_row.row).map(|row| self.reporting.report_row(row, &prompt_row.job()));
        prompt_row.record(report);
    }
}
