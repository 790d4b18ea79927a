//! Drafts with a smaller model that has the same tokenizer.

use super::autoregressive::AutoregressivePasses;
use super::draft_model_pages::DraftModelPages;
use super::recurrent_states::DraftStates;
use crate::backend::{self, Backend};
use crate::engine::adapter::RowAdapters;
use crate::engine::draft::drafter::{DraftJob, DraftRequest, Drafter, Owner};
use crate::engine::ids::SequenceId;
use crate::engine::runner::ModelRunner;
use crate::model::{ModelCache, ModelSpec, Network};
use crate::tensor::{KvDtype, PageFormat, PageId};

pub struct DraftModelDrafter<B: Backend> {
    network: Network<B>,
    max_positions: usize,
    cache: ModelCache<B>,
    pages: DraftModelPages,
    passes: AutoregressivePasses,
}

/// The KV cache is 16-bit, which halves its size. The rounding can only lower the acceptance rate. Sliding-window
/// layers keep all positions, because the drafter has only the page numbers of the target's main table.
fn page_format(spec: &ModelSpec) -> PageFormat {
    PageFormat::new(&spec.cache_needs(), KvDtype::F16, 0)
}

impl<B: Backend> DraftModelDrafter<B> {
    /// Returns the memory of the drafter's KV cache, beside a target's cache of `pages`.
    pub fn cache_bytes(spec: &ModelSpec, pages: usize) -> usize {
        let format = page_format(spec);
        (pages + DraftStates::pages(&format.groups)) * format.bytes()
    }

    pub fn new(backend: &mut B, network: Network<B>, spec: &ModelSpec, pages: usize) -> backend::Result<Self> {
        let format = page_format(spec);
        Ok(Self {
            network,
            max_positions: spec.max_positions,
            cache: ModelCache::new(backend, &format, pages + DraftStates::pages(&format.groups))?,
            pages: DraftModelPages::new(DraftStates::new(&format.groups, pages as PageId)),
            passes: AutoregressivePasses::default(),
        })
    }
}

impl<B: Backend> Drafter<ModelRunner<B>> for DraftModelDrafter<B> {
    fn name(&self) -> &'static str {
        "model"
    }

    fn backlog(&mut self, _: &mut ModelRunner<B>, request: &DraftRequest) -> Option<usize> {
        let fits = request.tokens.len() + request.room <= self.max_positions;
        self.pages.backlog(request.cached()).filter(|_| fits)
    }

    fn extend(&mut self, target: &mut ModelRunner<B>, jobs: &mut [DraftJob]) -> backend::Result<usize> {
        let has_rows = self.passes.fill_batch(jobs, |job, batch| {
            self.pages.push_rows(job.request.cached(), &job.draft.tokens, job.rows, batch)
        });
        if !has_rows {
            return Ok(0);
        }
        target.device.launch(&self.network, &self.passes.batch, &RowAdapters::default(), &mut self.cache, |_, _, _| {});
        self.passes.sample(&mut target.device, self.network.layout, jobs)
    }

    fn forget(&mut self, id: SequenceId, _: Option<(Owner, &[u32])>) {
        self.passes.forget(id);
        self.pages.forget(id);
    }
}
