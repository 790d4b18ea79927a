//! The served network on its back end, with its cache and buffers.

use super::draft_model::{DraftCache, DraftModel};
use super::layer::Activations;
use super::network::Network;
use crate::backend::{self, Backend, DeviceTraffic};
use crate::sampling::{DecideTimes, HostLogits, PromptRow, RowLayout, Verification};
use crate::tensor::{Batch, PAGE_TOKENS, PageId};

/// Prompt rows go through the head in tiles of at most so many bytes of logits, and so many rows.
const PROMPT_TILE_BYTES: usize = 16 << 20;
const PROMPT_TILE_ROWS: usize = 48;

pub struct Decoder<B: Backend> {
    backend: B,
    network: Network<B>,
    cache: B::Cache,
    /// The scheduler doesn't know of it.
    probe_page: PageId,
    activations: Activations<B::Rows>,
    logits: B::Logits,
    /// Apart from `logits`, since both are live in one step.
    prompt_logits: B::Logits,
}

impl<B: Backend> Decoder<B> {
    pub(super) fn new(backend: B, network: Network<B>, cache: B::Cache, probe_page: PageId) -> Self {
        let (activations, logits, prompt_logits) = Default::default();
        Self { backend, network, cache, probe_page, activations, logits, prompt_logits }
    }

    pub fn layout(&self) -> RowLayout {
        self.network.layout
    }

    pub fn take_traffic(&mut self) -> DeviceTraffic {
        self.backend.take_traffic()
    }

    /// One pass over all rows, which leaves the logits of those that decide a token for [`Self::decide`].
    pub fn forward(&mut self, batch: &Batch) {
        self.network.forward(&mut self.backend, batch, &mut self.cache, &mut self.activations, &mut self.logits);
    }

    pub fn decide(&mut self, sequences: &mut [Verification]) -> backend::Result<DecideTimes> {
        self.backend.decide(&self.logits, self.network.layout, sequences)
    }

    /// Runs `model` between two steps, on the same threads and buffers, and picks from its rows.
    pub fn draft(
        &mut self,
        model: &mut DraftModel<B>,
        batch: &Batch,
        sequences: &mut [Verification],
    ) -> backend::Result<()> {
        let cache = match &mut model.cache {
            DraftCache::Own(cache) => cache,
            DraftCache::Spare(pages) => {
                let page_of = |slot: &usize| (slot / PAGE_TOKENS) as PageId;
                let stays_out = batch.cache_slots().iter().all(|slot| pages.contains(&page_of(slot)));
                assert!(stays_out, "a drafter's keys and values never enter the target's pages");
                &mut self.cache
            }
        };
        model.network.forward(&mut self.backend, batch, cache, &mut self.activations, &mut self.logits);
        self.backend.decide(&self.logits, model.network.layout, sequences).map(drop)
    }

    /// Copies a page's keys and values into one of a draft model's spare pages.
    pub fn copy_to_spare_page(&mut self, from: PageId, to: PageId) {
        assert!(to > self.probe_page);
        self.backend.copy_page(&mut self.cache, from, to);
    }

    /// The rows that the last pass left.
    pub fn host_logits(&mut self) -> backend::Result<HostLogits<'_>> {
        self.backend.stage(&self.logits, self.network.layout)
    }

    /// The logits of a fixed input, which a sound back end always computes alike.
    pub fn probe(&mut self) -> backend::Result<Vec<u8>> {
        let (mut batch, mut row) = (Batch::default(), Vec::new());
        batch.push([0, 0], 0, &[self.probe_page], 1);
        self.forward(&batch);
        self.host_logits()?.export_row(0, &mut row)?;
        Ok(row)
    }

    /// The most prompt rows that should have logits at once.
    pub fn prompt_tile_rows(&self) -> usize {
        (PROMPT_TILE_BYTES / size_of::<f32>() / self.layout().stride()).clamp(1, PROMPT_TILE_ROWS)
    }

    /// Makes the logits of positions that any earlier pass computed.
    pub fn project_prompt(&mut self, slots: &[usize]) {
        assert!(slots.len() <= self.prompt_tile_rows());
        let states = &mut self.activations.normed;
        self.network.project(&mut self.backend, &mut self.cache, slots, states, &mut self.prompt_logits);
    }

    pub fn score_prompt(&mut self, rows: &mut [PromptRow]) -> backend::Result<()> {
        self.backend.score(&self.prompt_logits, self.network.layout, rows)
    }
}
