//! Drafts with a network, one token a pass, for all sequences in one batch.

mod borrowed;
mod mirrored;

use std::collections::HashMap;

use borrowed::Borrowed;
use mirrored::Mirrored;

use super::seam::{DraftRequest, Drafter, Job, Owner};
use crate::backend::{self, Backend};
use crate::model::{Decoder, DraftModel};
use crate::sampling::{RowSampler, Verdict, Verification};
use crate::scheduler::SequenceId;
use crate::tensor::Batch;

/// Where a draft model's keys and values are.
trait Pages: Send {
    const DRAFTER: &str;

    fn backlog(&mut self, request: &DraftRequest) -> Option<usize>;
    /// Before a step's first pass.
    fn begin(&mut self) {}
    /// Adds the job's next rows to `batch`. True if the last of them has logits, which decide its next token.
    fn feed<B: Backend>(&mut self, target: &mut Decoder<B>, job: &Job, batch: &mut Batch) -> bool;
    fn forget(&mut self, _: SequenceId) {}
}

struct ModelDrafter<B: Backend, P> {
    model: DraftModel<B>,
    pages: P,
    batch: Batch,
    /// Of this step, each past its draft so far.
    samplers: HashMap<SequenceId, RowSampler>,
}

pub fn model_drafter<B: Backend>(model: DraftModel<B>) -> Box<dyn Drafter<Decoder<B>>> {
    let (batch, samplers) = Default::default();
    match model.spare_pages() {
        Some(spare) => Box::new(ModelDrafter { model, pages: Borrowed::new(spare), batch, samplers }),
        None => Box::new(ModelDrafter { model, pages: Mirrored::default(), batch, samplers }),
    }
}

/// Both models race on the same noise, so the target picks another token only where its logits differ from the
/// drafter's by more than the winner's lead. That tells much more than the winner's probability does.
fn confidence(lead: f32) -> f32 {
    1.0 / (1.0 + (0.4 - 1.2 * lead).exp())
}

impl<B: Backend, P: Pages> Drafter<Decoder<B>> for ModelDrafter<B, P> {
    fn name(&self) -> &'static str {
        P::DRAFTER
    }

    fn backlog(&mut self, request: &DraftRequest) -> Option<usize> {
        self.pages.backlog(request).filter(|_| request.tokens.len() + request.room <= self.model.max_positions)
    }

    fn extend(&mut self, target: &mut Decoder<B>, jobs: &mut [Job]) -> backend::Result<usize> {
        if jobs.iter().all(|job| job.draft.tokens.is_empty()) {
            self.samplers.clear();
            self.pages.begin();
        }
        self.batch.clear();
        let mut picking = Vec::new();
        for job in jobs {
            job.draft.is_closed = true;
            if self.pages.feed(target, job, &mut self.batch) {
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
        target.draft(&mut self.model, &self.batch, &mut picks)?;
        for (job, sampler, verdict) in picking {
            // A row that isn't finite picks nothing.
            if let Some(&token) = verdict.tokens.first() {
                job.draft.push(token, confidence(verdict.lead));
                job.draft.is_closed = sampler.ends_with(token);
                self.samplers.insert(job.request.id, sampler);
            }
        }
        Ok(self.batch.tokens().len())
    }

    fn forget(&mut self, id: SequenceId, _: Option<(Owner, &[u32])>) {
        self.samplers.remove(&id);
        self.pages.forget(id);
    }
}
