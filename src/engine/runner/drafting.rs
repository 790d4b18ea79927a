//! The draft network's passes. They run between the target's, on the same threads and buffers.

use super::{Device, DraftNetwork, ModelRunner};
use crate::backend::{self, Backend};
use crate::engine::adapter::RowAdapters;
use crate::engine::cache::CachedSequence;
use crate::model::{DraftPass, StateDrafter};
use crate::sampling::{LogprobMode, LogprobSpec, PromptRow, Verification};
use crate::tensor::Batch;

impl<B: Backend> ModelRunner<B> {
    fn with_reader(&mut self, batch: &Batch, run: impl FnOnce(&StateDrafter<B>, DraftPass<B>)) {
        let Self { device: Device { backend, drafter_buffers: buffers, .. }, networks, cache, .. } = self;
        if let Some(reader) = networks.reader() {
            run(
                reader,
                DraftPass { backend, target: &networks.target, batch, cache: cache.draft_for_writing(batch), buffers },
            );
        }
    }

    /// Gives a drafter that reads the target's states those of the pass over `batch`.
    pub(in crate::engine) fn write_draft_context(&mut self, batch: &Batch) {
        if !batch.tokens().is_empty() {
            self.with_reader(batch, StateDrafter::write_context);
        }
    }

    /// Adds the draft model's next rows to `batch`, and returns true if the last of them has logits.
    pub(in crate::engine) fn push_draft_rows(
        &mut self,
        sequence: CachedSequence,
        drafted: &[u32],
        max_rows: usize,
        batch: &mut Batch,
    ) -> bool {
        self.cache.push_draft_rows(&mut self.device.backend, sequence, drafted, max_rows, batch)
    }

    /// Runs a drafter that makes one token a pass, and picks from its rows.
    pub(in crate::engine) fn draft(
        &mut self,
        batch: &Batch,
        adapters: &RowAdapters,
        picks: &mut [Verification],
    ) -> backend::Result<()> {
        self.with_reader(batch, |reader, pass| reader.draft(pass, &[]));
        let Self { device, networks, cache, .. } = self;
        let layout = match networks.draft.as_ref().expect("a draft model was loaded") {
            DraftNetwork::Model(network) => {
                device.launch(network, None, batch, adapters, cache.draft_for_writing(batch));
                network.layout
            }
            DraftNetwork::Reader(reader) => {
                reader.logits(&mut device.backend, &device.drafter_buffers, &mut device.logits);
                networks.target.layout
            }
        };
        device.backend.decide(&device.logits, layout, picks).map(drop)
    }

    /// Runs a block for each sequence. Returns the candidates of each of `head_rows`, if the drafter has such.
    pub(in crate::engine) fn draft_blocks(
        &mut self,
        batch: &Batch,
        head_rows: &[usize],
    ) -> backend::Result<Vec<Vec<u32>>> {
        self.with_reader(batch, |reader, pass| reader.draft(pass, head_rows));
        let (Device { backend, drafter_buffers, logits, .. }, networks) = (&mut self.device, &self.networks);
        let reader = networks.reader().expect("a block drafter was loaded");
        let Some(top) = reader.candidates() else { return Ok(Vec::new()) };
        let spec = LogprobSpec { mode: LogprobMode::Raw, top, named_ids: Vec::new() };
        let unscored = |row| PromptRow { row, token: 0, spec: spec.clone(), logprobs: None };
        let mut rows = Vec::from_iter((0..head_rows.len()).map(unscored));
        reader.logits(backend, drafter_buffers, logits);
        backend.score(logits, networks.target.layout, &mut rows)?;
        let best = |row: PromptRow| {
            row.logprobs.into_iter().flatten().flat_map(|record| record.top).map(|token| token.id).collect()
        };
        Ok(rows.into_iter().map(best).collect())
    }

    /// Picks from some of the last blocks' head rows, which follow the `previous` tokens.
    pub(in crate::engine) fn pick_from_blocks(
        &mut self,
        rows: &[usize],
        previous: &[u32],
        picks: &mut [Verification],
    ) -> backend::Result<()> {
        let (Device { backend, drafter_buffers, logits, .. }, networks) = (&mut self.device, &self.networks);
        let reader = networks.reader().expect("a block drafter was loaded");
        reader.logits_after(backend, (rows, previous), drafter_buffers, logits);
        backend.decide(logits, networks.target.layout, picks).map(drop)
    }
}
