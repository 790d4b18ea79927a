//! The served network on its back end, with the cache's memory and the buffers of a pass.

mod drafting;

use std::time::Duration;

use super::adapter::RowAdapters;
use super::cache::CacheStore;
use crate::backend::{self, Backend, DeviceTraffic, HostLogits};
use crate::model::{Activations, DrafterBuffers, ModelCache, Network, StateDrafter};
use crate::sampling::{DecideTimes, PromptRow, RowLayout, Verification};
use crate::tensor::Batch;

/// A back end with the buffers that every network's pass reuses.
pub(super) struct Device<B: Backend> {
    pub backend: B,
    activations: Activations<B::Rows>,
    drafter_buffers: DrafterBuffers<B::Rows>,
    logits: B::Logits,
}

impl<B: Backend> Device<B> {
    pub fn new(backend: B) -> Self {
        let (activations, drafter_buffers, logits) = Default::default();
        Self { backend, activations, drafter_buffers, logits }
    }

    /// `reader` is shown the network's states.
    fn launch(
        &mut self,
        network: &Network<B>,
        reader: Option<&StateDrafter<B>>,
        batch: &Batch,
        adapters: &RowAdapters,
        cache: &mut ModelCache<B>,
    ) {
        let Self { backend, activations, drafter_buffers, logits } = self;
        network.forward(backend, batch, &adapters.on::<B>(), cache, activations, |backend, place, rows| {
            reader.into_iter().for_each(|reader| reader.tap(backend, place, rows, drafter_buffers));
        });
        network.project_logits(backend, cache, batch.head_slots(), activations, logits);
    }

    /// Returns the logits of a fixed input, which a sound back end always computes alike.
    pub fn probe(&mut self, network: &Network<B>, cache: &mut CacheStore<B>) -> backend::Result<Vec<u8>> {
        let (batch, mut row) = (cache.probe_batch(), Vec::new());
        self.launch(network, None, &batch, &RowAdapters::default(), cache.target_for_writing(&batch));
        self.backend.stage(&self.logits, network.layout)?.export_row(0, &mut row)?;
        Ok(row)
    }
}

pub(super) enum DraftNetwork<B: Backend> {
    Model(Network<B>),
    Reader(StateDrafter<B>),
}

pub(super) struct Networks<B: Backend> {
    pub target: Network<B>,
    pub draft: Option<DraftNetwork<B>>,
}

impl<B: Backend> Networks<B> {
    pub(in crate::engine) fn reader(&self) -> Option<&StateDrafter<B>> {
        if let Some(DraftNetwork::Reader(reader)) = &self.draft { Some(reader) } else { None }
    }
}

pub struct ModelRunner<B: Backend> {
    device: Device<B>,
    networks: Networks<B>,
    pub(super) cache: CacheStore<B>,
    /// Prompt rows have a buffer of their own, since both kinds of row are live in one step.
    prompt_logits: B::Logits,
}

impl<B: Backend> ModelRunner<B> {
    pub(super) fn new(backend: B, networks: Networks<B>, cache: CacheStore<B>) -> Self {
        Self { device: Device::new(backend), networks, cache, prompt_logits: B::Logits::default() }
    }

    /// Swaps the target, and the draft network if `others` has one.
    pub(super) fn swap_networks(&mut self, others: &mut Networks<B>) {
        std::mem::swap(&mut self.networks.target, &mut others.target);
        if others.draft.is_some() {
            std::mem::swap(&mut self.networks.draft, &mut others.draft);
        }
    }

    pub fn layout(&self) -> RowLayout {
        self.networks.target.layout
    }

    /// Returns the most prompt rows that should have logits at once.
    pub fn prompt_tile_rows(&self) -> usize {
        (B::SIZING.prompt_tile_bytes / size_of::<f32>() / self.layout().stride()).clamp(1, B::SIZING.prompt_tile_rows)
    }

    pub(super) fn take_traffic(&mut self) -> DeviceTraffic {
        self.device.backend.take_traffic()
    }

    /// Starts one pass over all rows. [`Self::decide`] and [`Self::host_logits`] wait for its logits.
    pub(super) fn launch(&mut self, batch: &Batch, adapters: &RowAdapters) {
        let Self { device, networks, cache, .. } = self;
        device.launch(&networks.target, networks.reader(), batch, adapters, cache.target_for_writing(batch));
    }

    /// Keeps the experts that the pass over `batch` chose, if the cache keeps any.
    pub(super) fn remember_routes(&mut self, batch: &Batch) -> backend::Result<()> {
        let Some(routes) = &mut self.cache.routes else { return Ok(()) };
        self.device.backend.routes().map(|chosen| routes.remember(batch.cache_slots(), chosen))
    }

    pub(super) fn decide(&mut self, sequences: &mut [Verification]) -> backend::Result<DecideTimes> {
        self.device.backend.decide(&self.device.logits, self.networks.target.layout, sequences)
    }

    pub(super) fn host_logits(&mut self) -> backend::Result<HostLogits<'_>> {
        self.device.backend.stage(&self.device.logits, self.networks.target.layout)
    }

    /// Scores the positions in `slots`, which this step or an earlier one computed. `rows[i]` belongs to `slots[i]`.
    pub(super) fn score_prompt(&mut self, slots: &[usize], rows: &mut [PromptRow]) -> backend::Result<Duration> {
        assert!(slots.len() <= self.prompt_tile_rows());
        let Device { backend, activations, .. } = &mut self.device;
        self.networks.target.project_logits(backend, self.cache.target(), slots, activations, &mut self.prompt_logits);
        backend.score(&self.prompt_logits, self.networks.target.layout, rows)
    }

    pub(super) fn probe(&mut self) -> backend::Result<Vec<u8>> {
        self.device.probe(&self.networks.target, &mut self.cache)
    }
}
