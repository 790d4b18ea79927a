//! Verifies draft tokens. A sequence with k drafts has k + 1 rows, and output token i is sampled from row i.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::collector::LogprobCollector;
use super::layout::RowError;
use super::sampler::{Pick, RowSampler};

/// The time that a back end spent on a batch of rows, split between sampling and logprobs.
#[derive(Clone, Copy, Default)]
pub struct SampleTimes {
    pub sample: Duration,
    pub logprobs: Duration,
}

#[derive(Default)]
pub struct VerifyResult {
    /// The accepted drafts, followed by either the token that replaces the first rejected draft or the bonus token.
    pub tokens: Vec<u32>,
    pub accepted_drafts: usize,
    /// The indices in `tokens` of the stop ids that an unfinished grammar demanded. They don't end the reply.
    pub held_stops: Vec<usize>,
    /// The last pick's [`Pick::lead`].
    pub lead: f32,
    /// The error that kept the row after `tokens` from giving a token. It is ignored if the reply ends before that row.
    pub fault: Option<RowError>,
    /// The time that one thread spent on this sequence alone, its grammar included.
    pub time: Duration,
}

/// One sequence's share of a batch of logits.
pub struct Verification<'a> {
    pub rows: Range<usize>,
    pub drafts: &'a [u32],
    pub sampler: &'a mut RowSampler,
    pub collector: Option<&'a mut LogprobCollector>,
    pub verify_result: &'a mut VerifyResult,
}

impl Verification<'_> {
    /// Picks a token from each row in order, and accepts a draft only if it equals that pick.
    ///
    /// The back end supplies `pick`, which never sees a draft, so the output can't depend on the drafter. `pick` is
    /// given the collector too, so that it may record the row's logprobs at once.
    pub fn run(
        &mut self,
        mut pick: impl FnMut(usize, &mut RowSampler, Option<&mut LogprobCollector>) -> Result<Pick, RowError>,
    ) {
        assert_eq!(self.rows.len(), self.drafts.len() + 1);
        let start = Instant::now();
        let verify_result = &mut *self.verify_result;
        *verify_result = VerifyResult::default();
        for row in self.rows.clone() {
            let Pick { token, lead } = match pick(row, self.sampler, self.collector.as_deref_mut()) {
                Ok(picked) => picked,
                Err(fault) => {
                    verify_result.fault = Some(fault);
                    break;
                }
            };
            let may_stop = self.sampler.accept_token(token);
            if !may_stop {
                verify_result.held_stops.push(verify_result.tokens.len());
            }
            verify_result.tokens.push(token);
            verify_result.lead = lead;
            if self.drafts.get(verify_result.accepted_drafts) != Some(&token) {
                break;
            }
            verify_result.accepted_drafts += 1;
        }
        verify_result.time = start.elapsed();
    }
}
