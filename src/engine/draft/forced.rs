//! Drafts the tokens that a grammar forces, which are known before the model runs. The target still verifies them, so
//! they have logprobs like any other token.

use super::drafter::{DraftJob, DraftRequest, DraftTarget, Drafter, Owner};
use crate::backend;
use crate::engine::ids::SequenceId;

pub struct ForcedDrafter;

impl<Target: DraftTarget> Drafter<Target> for ForcedDrafter {
    fn name(&self) -> &'static str {
        "grammar"
    }

    fn backlog(&mut self, _: &mut Target, request: &DraftRequest) -> Option<usize> {
        (!request.sampler.forced_tokens().is_empty()).then_some(0)
    }

    fn extend(&mut self, _: &mut Target, jobs: &mut [DraftJob]) -> backend::Result<usize> {
        for DraftJob { request, draft, .. } in jobs {
            for &token in request.sampler.forced_tokens().iter().take(request.room) {
                draft.push(token, 1.0);
            }
            draft.is_closed = true;
        }
        Ok(0)
    }

    fn forget(&mut self, _: SequenceId, _: Option<(Owner, &[u32])>) {}
}
