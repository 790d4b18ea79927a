//! The served network on its back end, with the cache's memory and the buffers of a pass.

use std::time::Duration;

use super::cache::{CacheStore, CachedSequence};
use crate::backend::{self, Backend, DeviceTraffic, HostLogits};
use crate::model::{Activations, ModelCache, Network};
use crate::sampling::{DecideTimes, PromptRow, RowLayout, Verification};
use crate::tensor::Batch;

/// A back end with the buffers that every network's pass reuses.
struct Device<B: Backend> {
    backend: B,
    activations: Activations<B::Rows>,
    logits: B::Logits,
}

impl<B: Backend> Device<B> {
    fn launch(&mut self, network: &Network<B>, batch: &Batch, cache: &mut ModelCache<B>) {
        let Self { backend, activations, logits } = self;
        network.forward(backend, batch, cache, activations, |_, _, _| {});
        network.project_logits(backend, cache, batch.head_slots(), activations, logits);
    }
}

pub struct ModelRunner<B: Backend> {
    device: Device<B>,
    network: Network<B>,
    pub(super) cache: CacheStore<B>,
    /// Prompt rows have a buffer of their own, since both kinds of row are live in one step.
    prompt_logits: B::Logits,
}

impl<B: Backend> ModelRunner<B> {
    pub(super) fn new(backend: B, network: Network<B>, cache: CacheStore<B>) -> Self {
        let (activations, logits, prompt_logits) = Default::default();
        Self { device: Device { backend, activations, logits }, network, cache, prompt_logits }
    }

    pub fn layout(&self) -> RowLayout {
        self.network.layout
    }

    /// Returns the most prompt rows that should have logits at once.
    pub fn prompt_tile_rows(&self) -> usize {
        (B::SIZING.prompt_tile_bytes / size_of::<f32>() / self.layout().stride()).clamp(1, B::SIZING.prompt_tile_rows)
    }

    pub(super) fn take_traffic(&mut self) -> DeviceTraffic {
        self.device.backend.take_traffic()
    }

    /// Starts one pass over all rows. [`Self::decide`] and [`Self::host_logits`] wait for its logits.
    pub(super) fn launch(&mut self, batch: &Batch) {
        self.device.launch(&self.network, batch, self.cache.target_for_writing(batch));
    }

    pub(super) fn decide(&mut self, sequences: &mut [Verification]) -> backend::Result<DecideTimes> {
        self.device.backend.decide(&self.device.logits, self.network.layout, sequences)
    }

    pub(super) fn host_logits(&mut self) -> backend::Result<HostLogits<'_>> {
        self.device.backend.stage(&self.device.logits, self.network.layout)
    }

    /// Scores the positions in `slots`, which this step or an earlier one computed. `rows[i]` belongs to `slots[i]`.
    pub(super) fn score_prompt(&mut self, slots: &[usize], rows: &mut [PromptRow]) -> backend::Result<Duration> {
        assert!(slots.len() <= self.prompt_tile_rows());
        let Device { backend, activations, .. } = &mut self.device;
        self.network.project_logits(backend, self.cache.target(), slots, activations, &mut self.prompt_logits);
        backend.score(&self.prompt_logits, self.network.layout, rows)
    }

    /// Adds the draft model's next rows to `batch`; see [`CacheStore::push_draft_rows`].
    pub(super) fn push_draft_rows(
        &mut self,
        sequence: CachedSequence,
        drafted: &[u32],
        max_rows: usize,
        batch: &mut Batch,
    ) -> bool {
        self.cache.push_draft_rows(&mut self.device.backend, sequence, drafted, max_rows, batch)
    }

    /// Runs a draft model between two steps, on the same threads and buffers, and picks from its rows.
    pub(super) fn draft(
        &mut self,
        network: &Network<B>,
        batch: &Batch,
        picks: &mut [Verification],
    ) -> backend::Result<()> {
        self.device.launch(network, batch, self.cache.draft_for_writing(batch));
        self.device.backend.decide(&self.device.logits, network.layout, picks).map(drop)
    }

    /// Returns the logits of a fixed input, which a sound back end always computes alike.
    pub(super) fn probe(&mut self) -> backend::Result<Vec<u8>> {
        let (batch, mut row) = (self.cache.probe_batch(), Vec::new());
        self.launch(&batch);
        self.host_logits()?.export_row(0, &mut row)?;
        Ok(row)
    }
}
