//! Drafts with a model or a head that makes one token a pass, for all sequences in one batch.

use std::collections::HashMap;

use super::drafter::{DraftJob, DraftModel, DraftRequest, Drafter, Owner};
use super::picking::DraftPicker;
use crate::backend::{self, Backend};
use crate::engine::adapter::RowAdapters;
use crate::engine::ids::SequenceId;
use crate::engine::runner::ModelRunner;
use crate::tensor::Batch;

pub struct AutoregressiveDrafter {
    model: DraftModel,
    batch: Batch,
    pickers: HashMap<SequenceId, DraftPicker>,
}

impl AutoregressiveDrafter {
    pub fn new(model: DraftModel) -> Self {
        Self { model, batch: Batch::default(), pickers: HashMap::new() }
    }
}

impl<B: Backend> Drafter<ModelRunner<B>> for AutoregressiveDrafter {
    fn name(&self) -> &'static str {
        self.model.name
    }

    fn backlog(&mut self, target: &mut ModelRunner<B>, request: &DraftRequest) -> Option<usize> {
        let fits = request.tokens.len() + request.room <= self.model.max_positions;
        target.cache.draft_backlog(request.cached()).filter(|_| fits)
    }

    fn extend(&mut self, target: &mut ModelRunner<B>, jobs: &mut [DraftJob]) -> backend::Result<usize> {
        if jobs.iter().all(|job| job.draft.tokens.is_empty()) {
            self.pickers.clear();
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
                let picker =
                    self.pickers.remove(&job.request.id).unwrap_or_else(|| DraftPicker::new(job.request.sampler));
                picking.push((job, picker));
            }
        }
        if self.batch.tokens().is_empty() {
            return Ok(0);
        }
        let mut picks = DraftPicker::for_rows(picking.iter_mut().map(|(_, picker)| picker));
        target.draft(&self.batch, &adapters, &mut picks)?;
        for (job, picker) in picking {
            job.draft.is_closed = !picker.extend(job.draft);
            self.pickers.insert(job.request.id, picker);
        }
        Ok(self.batch.tokens().len())
    }

    fn forget(&mut self, id: SequenceId, _: Option<(Owner, &[u32])>) {
        self.pickers.remove(&id);
    }
}
