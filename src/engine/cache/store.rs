//! The contents of the target model's KV cache. Every pass of that model gets its memory from here.

use std::ops::Range;

use super::group::PageCopy;
use super::prompt_logprobs::{PromptLogprobCache, REMEMBERED_BYTES};
use super::routed_experts::RoutedExpertsCache;
use crate::backend::{self, Backend};
use crate::model::{ModelCache, Routing};
use crate::sampling::{LogprobSpec, TokenLogprobs};
use crate::tensor::{Batch, PAGE_TOKENS, PageFormat, PageId, PageTable};

const PROBE_TOKENS: [u32; 2] = [0, 0];

pub struct StoreSpec {
    pub format: PageFormat,
    /// A drafter that reads the target's pages writes its own tokens into this many further pages.
    pub spare_pages: usize,
    /// If this is set, each position's routed experts are cached.
    pub routing: Option<Routing>,
}

impl StoreSpec {
    /// Returns the ids of the spare pages. They come after the `pages` for sequences and the health probe's pages.
    pub fn spare_range(&self, pages: usize) -> Range<PageId> {
        let groups = &self.format.groups;
        let first = pages + groups.tables() + groups.state_pages;
        first as PageId..(first + self.spare_pages) as PageId
    }

    /// Returns the host memory of the prompt logprobs and routed experts that are cached with `pages`.
    pub fn remembered_bytes(&self, pages: usize) -> usize {
        pages * PAGE_TOKENS * (REMEMBERED_BYTES + self.routing.as_ref().map_or(0, Routing::position_bytes))
    }

    /// Returns the back end's memory for a store with `pages` for sequences.
    pub fn bytes_for(&self, pages: usize) -> usize {
        self.spare_range(pages).end as usize * self.format.bytes()
    }
}

pub struct CacheStore<B: Backend> {
    target: ModelCache<B>,
    prompt_logprobs: PromptLogprobCache,
    pub routed_experts: Option<RoutedExpertsCache>,
    probe: PageTable,
    spare: Range<PageId>,
}

impl<B: Backend> CacheStore<B> {
    pub fn new(backend: &mut B, spec: &StoreSpec, pages: usize) -> backend::Result<Self> {
        let spare = spec.spare_range(pages);
        Ok(Self {
            target: ModelCache::new(backend, &spec.format, spare.end as usize)?,
            prompt_logprobs: PromptLogprobCache::new(pages * PAGE_TOKENS),
            routed_experts: spec.routing.clone().map(|routing| RoutedExpertsCache::new(routing, pages * PAGE_TOKENS)),
            probe: PageTable::consecutive(&spec.format.groups, pages as PageId, PROBE_TOKENS.len()),
            spare,
        })
    }

    /// Returns the health probe's batch. The probe has its own pages, which no sequence is ever given.
    pub fn probe_batch(&self) -> Batch {
        let mut batch = Batch::default();
        batch.push_paged(PROBE_TOKENS, 0, &self.probe, 1);
        batch
    }

    pub fn target(&self) -> &ModelCache<B> {
        &self.target
    }

    /// Returns the target's cache for a forward pass over `batch`, and drops the cached prompt logprobs of the slots
    /// that the pass overwrites.
    pub fn target_for_writing(&mut self, batch: &Batch) -> &mut ModelCache<B> {
        self.prompt_logprobs.forget(batch.cache_slots());
        &mut self.target
    }

    pub fn cached_prompt_logprob(&self, slot: usize, token: u32, spec: &LogprobSpec) -> Option<TokenLogprobs> {
        self.prompt_logprobs.recall(slot, token, spec)
    }

    pub fn cache_prompt_logprob(&mut self, slot: usize, record: &TokenLogprobs) {
        self.prompt_logprobs.remember(slot, record);
    }

    /// Copies a page for a sequence that resumes inside it, with all that is cached for its positions.
    pub fn copy_page(&mut self, backend: &mut B, &PageCopy { table, from, to }: &PageCopy) {
        self.target.copy_page(backend, table, from, to);
        let [from, to] = [from, to].map(|page| page as usize * PAGE_TOKENS);
        self.prompt_logprobs.forget(&Vec::from_iter(to..to + PAGE_TOKENS));
        if let Some(routed_experts) = &mut self.routed_experts {
            routed_experts.copy(from..from + PAGE_TOKENS, to);
        }
    }

    /// Copies a page of a window's table, or of the main one, into a spare page.
    pub fn copy_to_spare(&mut self, backend: &mut B, table: Option<usize>, from: PageId, to: PageId) {
        assert!(self.spare.contains(&to));
        self.target.copy_page(backend, table, from, to);
    }

    /// Returns the target's cache for a drafter's pass over `batch`, which may write only to spare pages.
    pub fn spare_for_writing(&mut self, batch: &Batch) -> &mut ModelCache<B> {
        let is_spare = |slot: &usize| self.spare.contains(&((slot / PAGE_TOKENS) as PageId));
        assert!(batch.cache_slots().iter().all(is_spare), "a drafter's keys and values never enter the target's pages");
        &mut self.target
    }
}
