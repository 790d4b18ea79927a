//! The served network on its back end, with the cache's memory and the buffers of a pass.

use std::time::Duration;

use super::adapter::RowAdapters;
use super::cache::CacheStore;
use crate::backend::{self, Backend, DeviceTraffic, HostLogits};
use crate::model::{Activations, ModelCache, Network, Tap, Tower};
use crate::sampling::{PromptRow, RowLayout, SampleTimes, Verification};
use crate::tensor::Batch;

/// A back end with the buffers that every network's forward pass reuses.
pub(super) struct Device<B: Backend> {
    pub backend: B,
    pub activations: Activations<B::Rows>,
    pub logits: B::Logits,
}

impl<B: Backend> Device<B> {
    pub fn new(backend: B) -> Self {
        Self { backend, activations: Activations::default(), logits: B::Logits::default() }
    }

    /// Starts a forward pass and its projection to logits. `tap` is called with the hidden states between the layers.
    pub fn launch(
        &mut self,
        network: &Network<B>,
        batch: &Batch,
        adapters: &RowAdapters,
        cache: &mut ModelCache<B>,
        tap: impl FnMut(&mut B, Tap, &B::Rows),
    ) {
        let Self { backend, activations, logits } = self;
        network.forward(backend, batch, &adapters.on::<B>(), cache, activations, tap);
        network.project_logits(backend, cache, batch.head_slots(), activations, logits);
    }

    /// Returns the logits of a fixed input. A healthy back end always gives the same bits.
    pub fn probe(&mut self, network: &Network<B>, cache: &mut CacheStore<B>) -> backend::Result<Vec<u8>> {
        let batch = cache.probe_batch();
        self.launch(network, &batch, &RowAdapters::default(), cache.target_for_writing(&batch), |_, _, _| {});
        let mut row = Vec::new();
        self.backend.stage(&self.logits, network.layout)?.export_row(0, &mut row)?;
        Ok(row)
    }
}

/// Runs the target model. Drafters borrow its device between its passes.
pub struct ModelRunner<B: Backend> {
    pub(super) device: Device<B>,
    pub(super) network: Network<B>,
    /// The vision tower that the model was loaded with. It serves whenever the latest weight update had none.
    first_tower: Option<Tower<B>>,
    pub(super) updated_tower: Option<Tower<B>>,
    pub(super) cache: CacheStore<B>,
    /// Prompt logprobs have their own logits buffer, because the logits for sampling are still needed in the same step.
    prompt_logits: B::Logits,
}

impl<B: Backend> ModelRunner<B> {
    pub(super) fn new(backend: B, network: Network<B>, first_tower: Option<Tower<B>>, cache: CacheStore<B>) -> Self {
        let device = Device::new(backend);
        Self { device, network, first_tower, updated_tower: None, cache, prompt_logits: B::Logits::default() }
    }

    pub(super) fn device_and_tower(&mut self) -> (&mut Device<B>, &Tower<B>) {
        let tower = self.updated_tower.as_ref().or(self.first_tower.as_ref());
        (&mut self.device, tower.expect("only a model with a tower has an image processor"))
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

    pub(super) fn discard_traffic(&mut self) {
        self.device.backend.discard_traffic();
    }

    /// Starts one pass over all rows. [`Self::sample`] and [`Self::host_logits`] wait for its logits.
    pub(super) fn launch(&mut self, batch: &Batch, adapters: &RowAdapters, tap: impl FnMut(&mut B, Tap, &B::Rows)) {
        self.device.launch(&self.network, batch, adapters, self.cache.target_for_writing(batch), tap);
    }

    /// Caches the routed experts of the pass over `batch`, if that cache is enabled.
    pub(super) fn cache_routed_experts(&mut self, batch: &Batch) -> backend::Result<()> {
        let Some(routed_experts) = &mut self.cache.routed_experts else { return Ok(()) };
        self.device.backend.routed_experts().map(|chosen| routed_experts.remember(batch.cache_slots(), chosen))
    }

    pub(super) fn sample(&mut self, sequences: &mut [Verification]) -> backend::Result<SampleTimes> {
        self.device.backend.sample(&self.device.logits, self.network.layout, sequences)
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

    /// Returns the final hidden states of the positions in `slots`, one after another.
    pub(super) fn final_states(&mut self, slots: &[usize]) -> backend::Result<&[f32]> {
        let Device { backend, activations, .. } = &mut self.device;
        self.network.final_states(backend, self.cache.target(), slots, activations)
    }

    pub(super) fn probe(&mut self) -> backend::Result<Vec<u8>> {
        self.device.probe(&self.network, &mut self.cache)
    }
}
