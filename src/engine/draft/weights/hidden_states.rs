//! Drafts with a network that reads the target's hidden states. EAGLE-3 and an MTP head make one token in a pass, and
//! DFlash and DSpark make a block.

use std::any::Any;

use super::autoregressive::AutoregressivePasses;
use super::block::BlockPasses;
use super::hidden_state_pages::HiddenStatePages;
use crate::backend::{self, Backend};
use crate::engine::draft::drafter::{DraftJob, DraftRequest, Drafter, Owner};
use crate::engine::ids::SequenceId;
use crate::engine::runner::ModelRunner;
use crate::model::{DraftPass, DrafterBuffers, DrafterSpec, ModelCache, StateDrafter, Tap};
use crate::tensor::{Batch, KvDtype, PageFormat, PageId};

enum Passes {
    Autoregressive(AutoregressivePasses),
    Block(BlockPasses),
}

pub struct HiddenStateDrafter<B: Backend> {
    name: &'static str,
    network: StateDrafter<B>,
    buffers: DrafterBuffers<B::Rows>,
    cache: ModelCache<B>,
    passes: Passes,
}

fn page_format(spec: &DrafterSpec, dtype: KvDtype) -> PageFormat {
    PageFormat::new(&spec.cache_needs(), dtype, 0)
}

impl<B: Backend> HiddenStateDrafter<B> {
    /// Returns the memory of the drafter's KV cache, beside a target's cache of `pages`.
    pub fn cache_bytes(spec: &DrafterSpec, dtype: KvDtype, pages: usize) -> usize {
        (pages + HiddenStatePages::SPARE_PAGES) * page_format(spec, dtype).bytes()
    }

    pub fn new(
        backend: &mut B,
        network: StateDrafter<B>,
        spec: &DrafterSpec,
        dtype: KvDtype,
        pages: usize,
    ) -> backend::Result<Self> {
        let passes = match spec.block() {
            Some(layout) => Passes::Block(BlockPasses::new(layout, HiddenStatePages::new(pages as PageId))),
            None => Passes::Autoregressive(AutoregressivePasses::default()),
        };
        let cache = ModelCache::new(backend, &page_format(spec, dtype), pages + HiddenStatePages::SPARE_PAGES)?;
        Ok(Self { name: spec.name, network, buffers: DrafterBuffers::default(), cache, passes })
    }
}

impl<B: Backend> Drafter<ModelRunner<B>> for HiddenStateDrafter<B> {
    fn name(&self) -> &'static str {
        self.name
    }

    /// The context length in the drafter's config is not enforced. It is only the length that the drafter was trained
    /// on, and the drafter still helps beyond it.
    fn backlog(&mut self, _: &mut ModelRunner<B>, request: &DraftRequest) -> Option<usize> {
        HiddenStatePages::backlog(request.cached())
    }

    fn extend(&mut self, target: &mut ModelRunner<B>, jobs: &mut [DraftJob]) -> backend::Result<usize> {
        let Self { network, buffers, cache, passes, .. } = self;
        let ModelRunner { device, network: target, .. } = target;
        match passes {
            Passes::Autoregressive(passes) => {
                let has_rows = passes.fill_batch(jobs, |job, batch| {
                    HiddenStatePages::push_row(job.request.cached(), &job.draft.tokens, batch);
                    true
                });
                if !has_rows {
                    return Ok(0);
                }
                let backend = &mut device.backend;
                network.draft(DraftPass { backend, target, batch: &passes.batch, cache, buffers }, &[]);
                network.logits(backend, buffers, &mut device.logits);
                passes.sample(device, target.layout, jobs)
            }
            Passes::Block(passes) => {
                if !passes.fill_batch(jobs) {
                    return Ok(0);
                }
                let backend = &mut device.backend;
                network.draft(DraftPass { backend, target, batch: &passes.batch, cache, buffers }, &passes.head_rows);
                passes.sample(device, network, buffers, target.layout, jobs)
            }
        }
    }

    fn forget(&mut self, id: SequenceId, _: Option<(Owner, &[u32])>) {
        if let Passes::Autoregressive(passes) = &mut self.passes {
            passes.forget(id);
        }
    }

    fn read_hidden_states(&mut self, backend: &mut B, tap: Tap, rows: &B::Rows) {
        self.network.tap(backend, tap, rows, &mut self.buffers);
    }

    fn copy_page(&mut self, backend: &mut B, from: PageId, to: PageId) {
        self.cache.copy_page(backend, None, from, to);
    }

    /// Writes the drafter's keys and values for every row of the target's pass, so that it never has to catch up.
    fn finish_target_pass(&mut self, target: &mut ModelRunner<B>, batch: &Batch) {
        if batch.tokens().is_empty() {
            return;
        }
        self.network.write_context(DraftPass {
            backend: &mut target.device.backend,
            target: &target.network,
            batch,
            cache: &mut self.cache,
            buffers: &mut self.buffers,
        });
    }

    fn swap_weights(&mut self, weights: &mut dyn Any) {
        std::mem::swap(&mut self.network, weights.downcast_mut().expect("an update has an MTP head"));
    }
}
