//! Drafts with a second language model, one token a pass, for all sequences in one batch.

use std::collections::HashMap;

use super::drafter::{DraftJob, DraftRequest, Drafter, Owner};
use crate::backend::{self, Backend};
use crate::engine::adapter::RowAdapters;
use crate::engine::ids::SequenceId;
use crate::engine::runner::ModelRunner;
use crate::sampling::{RowSampler, Verdict, Verification};
use crate::tensor::Batch;

/// Describes the runner's draft network.
#[derive(Clone, Copy)]
pub struct DraftModel {
    /// A copy of the target takes its adapters, and follows its updates.
    pub is_copy: bool,
    pub max_positions: usize,
}

pub struct AutoregressiveDrafter {
    model: DraftModel,
    batch: Batch,
    /// For each sequence in this step, a fork of its sampler that has moved past the draft tokens so far.
    samplers: HashMap<SequenceId, RowSampler>,
}

impl AutoregressiveDrafter {
    pub fn new(model: DraftModel) -> Self {
        Self { model, batch: Batch::default(), samplers: HashMap::new() }
    }
}

/// Estimates the chance that a draft token is accepted, from its `lead` over the runner-up. Both models sample with the
/// same noise, so the target picks another token only where its logits differ from the drafter's by more than that
/// lead. The lead therefore tells much more than the token's probability does.
fn confidence(lead: f32) -> f32 {
    1.0 / (1.0 + (0.4 - 1.2 * lead).exp())
}

impl<B: Backend> Drafter<ModelRunner<B>> for AutoregressiveDrafter {
    fn name(&self) -> &'static str {
        if self.model.is_copy { "self" } else { "model" }
    }

    fn backlog(&mut self, target: &mut ModelRunner<B>, request: &DraftRequest) -> Option<usize> {
        let fits = request.tokens.len() + request.room <= self.model.max_positions;
        target.cache.draft_backlog(request.cached()).filter(|_| fits)
    }

    fn extend(&mut self, target: &mut ModelRunner<B>, jobs: &mut [DraftJob]) -> backend::Result<usize> {
        if jobs.iter().all(|job| job.draft.tokens.is_empty()) {
            self.samplers.clear();
            target.cache.begin_drafts();
        }
        self.batch.clear();
        let (mut picking, mut adapters) = (Vec::new(), RowAdapters::default());
        for job in jobs {
            job.draft.is_closed = true;
            let first_row = self.batch.tokens().len();
            let picks = target.push_draft_rows(job.request.cached(), &job.draft.tokens, job.rows, &mut self.batch);
            adapters.push(job.request.adapter.filter(|_| self.model.is_copy), first_row..self.batch.tokens().len());
            if picks {
                let sampler = self.samplers.remove(&job.request.id).unwrap_or_else(|| job.request.sampler.fork());
                picking.push((job, sampler, Verdict::default()));
            }
        }
        if self.batch.tokens().is_empty() {
            return Ok(0);
        }
        let mut picks: Vec<_> = (picking.iter_mut().enumerate())
            .map(|(row, (_, sampler, verdict))| Verification {
                rows: row..row + 1,
                drafts: &[],
                sampler,
                collector: None,
                verdict,
            })
            .collect();
        target.draft(&self.batch, &adapters, &mut picks)?;
        for (job, sampler, verdict) in picking {
            // The sampler picks no token from a row of logits that isn't finite.
            if let Some(&token) = verdict.tokens.first() {
                job.draft.push(token, confidence(verdict.lead));
                job.draft.is_closed = sampler.is_end_token(token);
                self.samplers.insert(job.request.id, sampler);
            }
        }
        Ok(self.batch.tokens().len())
    }

    fn forget(&mut self, id: SequenceId, _: Option<(Owner, &[u32])>) {
        self.samplers.remove(&id);
    }
}
