//! A model in this process, fed one text at a time.

use std::ops::Range;

use super::Error;
use crate::backend::Backend;
use crate::model::{Decoder, ModelCard, Precision};
use crate::sampling::HostLogits;
use crate::tensor::{Batch, PAGE_TOKENS, PageId};

pub struct LocalModel<B: Backend> {
    pub card: ModelCard,
    decoder: Decoder<B>,
    batch: Batch,
}

impl<B: Backend> LocalModel<B> {
    pub fn new(card: ModelCard, decoder: Decoder<B>) -> Self {
        Self { card, decoder, batch: Batch::default() }
    }

    pub(super) fn name(&self) -> String {
        let ModelCard { source, precision, .. } = &self.card;
        if *precision == Precision::default() { source.clone() } else { format!("{source} ({})", precision.label()) }
    }

    pub(super) fn tile_rows(&self) -> usize {
        self.decoder.prompt_tile_rows()
    }

    /// The rows of `positions`. The last calls must have fed the positions before them.
    pub(super) fn feed(&mut self, tokens: &[u32], positions: Range<usize>) -> Result<HostLogits<'_>, Error> {
        let pages: Vec<PageId> = (0..positions.end.div_ceil(PAGE_TOKENS) as PageId).collect();
        self.batch.clear();
        self.batch.push(tokens[positions.clone()].iter().copied(), positions.start, &pages, positions.len());
        self.decoder.forward(&self.batch);
        Ok(self.decoder.host_logits()?)
    }
}
