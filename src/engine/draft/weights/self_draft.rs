//! Drafts with a quantized copy of the target model, which reads the target's keys and values and applies its adapters.

use std::any::Any;
use std::ops::Range;

use super::autoregressive::{AutoregressivePasses, is_first_pass};
use super::self_draft_pages::SelfDraftPages;
use crate::backend::{self, Backend};
use crate::engine::adapter::RowAdapters;
use crate::engine::draft::drafter::{DraftJob, DraftRequest, Drafter, Owner};
use crate::engine::ids::SequenceId;
use crate::engine::runner::ModelRunner;
use crate::model::Network;
use crate::tensor::{PageGroups, PageId};

pub struct SelfDrafter<B: Backend> {
    network: Network<B>,
    max_positions: usize,
    pages: SelfDraftPages,
    passes: AutoregressivePasses,
}

impl<B: Backend> SelfDrafter<B> {
    /// Returns how many spare pages the drafter needs in the target's cache.
    pub fn spare_pages(groups: &PageGroups) -> usize {
        SelfDraftPages::spare_pages(groups)
    }

    pub fn new(network: Network<B>, max_positions: usize, spare: Range<PageId>) -> Self {
        Self { network, max_positions, pages: SelfDraftPages::new(spare), passes: AutoregressivePasses::default() }
    }
}

impl<B: Backend> Drafter<ModelRunner<B>> for SelfDrafter<B> {
    fn name(&self) -> &'static str {
        "self"
    }

    fn backlog(&mut self, _: &mut ModelRunner<B>, request: &DraftRequest) -> Option<usize> {
        let fits = request.tokens.len() + request.room <= self.max_positions;
        SelfDraftPages::backlog(request.cached()).filter(|_| fits)
    }

    fn extend(&mut self, target: &mut ModelRunner<B>, jobs: &mut [DraftJob]) -> backend::Result<usize> {
        let ModelRunner { device, cache, .. } = target;
        if is_first_pass(jobs) {
            self.pages.clear();
        }
        let mut adapters = RowAdapters::default();
        let has_rows = self.passes.fill_batch(jobs, |job, batch| {
            let first_row = batch.tokens().len();
            let copy_page = |table, from, to| cache.copy_to_spare(&mut device.backend, table, from, to);
            let has_row = self.pages.push_row(job.request.cached(), &job.draft.tokens, batch, copy_page);
            adapters.push(job.request.adapter, first_row..batch.tokens().len());
            has_row
        });
        if !has_rows {
            return Ok(0);
        }
        let batch = &self.passes.batch;
        device.launch(&self.network, batch, &adapters, cache.spare_for_writing(batch), |_, _, _| {});
        self.passes.sample(device, self.network.layout, jobs)
    }

    fn forget(&mut self, id: SequenceId, _: Option<(Owner, &[u32])>) {
        self.passes.forget(id);
    }

    fn swap_weights(&mut self, weights: &mut dyn Any) {
        std::mem::swap(&mut self.network, weights.downcast_mut().expect("an update has a copy of the target"));
    }
}
