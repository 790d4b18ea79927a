//! The pass of a drafter that makes a whole block of tokens for each sequence at once.

use std::ops::Range;

use super::hidden_state_pages::HiddenStatePages;
use super::picking::DraftPicker;
use crate::backend::{self, Backend};
use crate::engine::draft::drafter::DraftJob;
use crate::engine::runner::Device;
use crate::model::{BlockLayout, DrafterBuffers, StateDrafter};
use crate::sampling::{LogprobMode, LogprobSpec, PromptRow, RowLayout};
use crate::tensor::Batch;

/// A draft that may still get tokens from its block.
struct OpenDraft {
    job: usize,
    picker: DraftPicker,
    /// The draft's remaining rows, as indices into [`BlockPasses::head_rows`].
    rows: Range<usize>,
}

/// For each pass, call [`Self::fill_batch`], run the network over [`Self::batch`], and call [`Self::sample`].
pub struct BlockPasses {
    pub batch: Batch,
    /// The rows of the batch that go through the output head.
    pub head_rows: Vec<usize>,
    layout: BlockLayout,
    pages: HiddenStatePages,
    open: Vec<OpenDraft>,
}

impl BlockPasses {
    pub fn new(layout: BlockLayout, pages: HiddenStatePages) -> Self {
        Self { batch: Batch::default(), head_rows: Vec::new(), layout, pages, open: Vec::new() }
    }

    /// Adds a block to the batch for each job that has enough pages. Returns false if no block was added.
    pub fn fill_batch(&mut self, jobs: &mut [DraftJob]) -> bool {
        self.pages.clear();
        self.batch.clear();
        self.head_rows.clear();
        self.open.clear();
        for (index, job) in jobs.iter_mut().enumerate() {
            job.draft.is_closed = true;
            let first_draft_row = self.batch.tokens().len() + self.layout.first_row;
            if !self.pages.push_block(job.request.cached(), self.layout, &mut self.batch) {
                continue;
            }
            let first_head_row = self.head_rows.len();
            self.head_rows.extend((first_draft_row..self.batch.tokens().len()).take(job.request.room));
            let picker = DraftPicker::new(job.request.sampler);
            self.open.push(OpenDraft { job: index, picker, rows: first_head_row..self.head_rows.len() });
        }
        !self.open.is_empty()
    }

    /// Samples each block's tokens in order, since a token's noise and penalties depend on the tokens before it.
    ///
    /// Returns the number of blocks. The controller prices such a pass by its sequences, so a block counts as one row.
    pub(in crate::engine) fn sample<B: Backend>(
        &mut self,
        device: &mut Device<B>,
        network: &StateDrafter<B>,
        buffers: &mut DrafterBuffers<B::Rows>,
        layout: RowLayout,
        jobs: &mut [DraftJob],
    ) -> backend::Result<usize> {
        let mut candidates = self.candidates(device, network, buffers, layout)?;
        while !self.open.is_empty() {
            let mut rows = Vec::new();
            let mut previous_tokens = Vec::new();
            for open in &mut self.open {
                let DraftJob { request, draft, .. } = &jobs[open.job];
                rows.push(open.rows.start);
                previous_tokens.push(*draft.tokens.last().unwrap_or(&request.tokens[request.computed]));
                let row_candidates = open.rows.next().and_then(|row| candidates.get_mut(row));
                open.picker.sampler.set_candidates(row_candidates.map(std::mem::take));
            }
            network.logits_after(&mut device.backend, (&rows, &previous_tokens), buffers, &mut device.logits);
            let pickers = self.open.iter_mut().map(|open| &mut open.picker);
            device.backend.sample(&device.logits, layout, &mut DraftPicker::for_rows(pickers))?;
            self.open.retain(|open| {
                let draft = &mut *jobs[open.job].draft;
                open.picker.extend(draft) && !open.rows.is_empty() && !draft.is_hopeless()
            });
        }
        Ok(self.batch.segments().len())
    }

    /// Returns each head row's likeliest tokens, if the drafter picks only among those, or else an empty list.
    fn candidates<B: Backend>(
        &self,
        device: &mut Device<B>,
        network: &StateDrafter<B>,
        buffers: &DrafterBuffers<B::Rows>,
        layout: RowLayout,
    ) -> backend::Result<Vec<Vec<u32>>> {
        let Some(top) = network.candidates() else { return Ok(Vec::new()) };
        let spec = LogprobSpec::new(LogprobMode::Raw, top);
        let unscored = |row| PromptRow { row, token: 0, spec: spec.clone(), logprobs: None };
        let mut rows: Vec<_> = (0..self.head_rows.len()).map(unscored).collect();
        network.logits(&mut device.backend, buffers, &mut device.logits);
        device.backend.score(&device.logits, layout, &mut rows)?;
        let likeliest_ids = |row: PromptRow| match row.logprobs {
            Some(Ok(record)) => record.top.iter().map(|token| token.id).collect(),
            _ => Vec::new(),
        };
        Ok(rows.into_iter().map(likeliest_ids).collect())
    }
}
