//! Samples draft tokens from a drafter's logits, with the request's own sampling parameters and random noise.

use crate::engine::draft::drafter::Draft;
use crate::sampling::{RowSampler, Verification, VerifyResult};

/// A fork of a sequence's sampler, which has moved past the draft's tokens so far.
pub struct DraftPicker {
    pub sampler: RowSampler,
    verify_result: VerifyResult,
}

impl DraftPicker {
    pub fn new(of_sequence: &RowSampler) -> Self {
        Self { sampler: of_sequence.fork(), verify_result: VerifyResult::default() }
    }

    /// Assigns each picker one row of logits, in order.
    pub fn for_rows<'a>(pickers: impl Iterator<Item = &'a mut Self>) -> Vec<Verification<'a>> {
        let pick = |(row, Self { sampler, verify_result }): (usize, &'a mut Self)| Verification {
            rows: row..row + 1,
            drafts: &[],
            sampler,
            collector: None,
            verify_result,
        };
        pickers.enumerate().map(pick).collect()
    }

    /// Adds the last sampled token to `draft`, and returns true if more tokens may follow it.
    pub fn extend(&self, draft: &mut Draft) -> bool {
        // A row gives no token if its logits aren't finite, or if the request allows none of the drafter's tokens.
        let Some(&token) = self.verify_result.tokens.first() else { return false };
        draft.push(token, confidence(self.verify_result.lead));
        !self.sampler.is_end_token(token)
    }
}

/// Estimates the chance that a draft token is accepted, from its `lead` over the runner-up. Both models sample with the
/// same noise, so the target picks another token only where its logits differ from the drafter's by more than that
/// lead. The lead therefore tells much more than the token's probability does.
fn confidence(lead: f32) -> f32 {
    1.0 / (1.0 + (0.4 - 1.2 * lead).exp())
}
