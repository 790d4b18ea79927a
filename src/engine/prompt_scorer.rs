//! Gives prompt tokens their logprobs: from what a cached position remembers, or else from its final state through
//! the head, a bounded tile at a time.

use std::time::Instant;

use super::slot::Slot;
use crate::backend::{self, Backend};
use crate::model::Decoder;
use crate::sampling::{LogprobSpec, PromptRow, RowError, TokenLogprobs};
use crate::scheduler::Work;
use crate::telemetry::StepReport;
use crate::tensor::cache_slot;

/// A position remembers this many alternatives, whatever its first request asked for.
const REMEMBERED_TOP: usize = 20;

/// A row that has to go through the head.
struct Miss {
    cache_slot: usize,
    sequence: usize,
    position: usize,
    /// In the sequence's records of this step.
    record: usize,
}

#[derive(Default)]
pub struct PromptScorer {
    /// By slot of the KV cache: the record of the token that last followed it.
    remembered: Vec<Option<TokenLogprobs>>,
}

impl PromptScorer {
    /// Must be called for every slot that is about to be written.
    pub fn forget(&mut self, cache_slots: &[usize]) {
        for &slot in cache_slots {
            self.remembered.get_mut(slot).map(Option::take);
        }
    }

    fn recall(&self, cache_slot: usize, token: u32, spec: &LogprobSpec) -> Option<TokenLogprobs> {
        let known = self.remembered.get(cache_slot)?.as_ref()?;
        let answers = known.chosen.id == token && spec.top <= REMEMBERED_TOP && spec.named_ids.is_empty();
        answers.then(|| best_of(known, spec.top))
    }

    fn remember(&mut self, cache_slot: usize, record: &TokenLogprobs) {
        if self.remembered.len() <= cache_slot {
            self.remembered.resize(cache_slot + 1, None);
        }
        self.remembered[cache_slot] = Some(best_of(record, REMEMBERED_TOP));
    }

    /// Fills each sequence's `prompt_logprobs` for the positions that its work names.
    pub fn score<B: Backend>(
        &mut self,
        decoder: &mut Decoder<B>,
        work: &[Work],
        sequences: &mut [Slot],
        report: &mut StepReport,
    ) -> backend::Result<()> {
        let (start, forward_before) = (Instant::now(), report.forward);
        let mut misses = Vec::new();
        for (sequence, (work, slot)) in work.iter().zip(&mut *sequences).enumerate() {
            let Some(spec) = slot.prompt_spec().cloned() else { continue };
            for (record, position) in work.scoring.clone().enumerate() {
                let cache_slot = cache_slot(&work.pages, position);
                let known = self.recall(cache_slot, slot.tokens[position + 1], &spec);
                if known.is_none() {
                    misses.push(Miss { cache_slot, sequence, position, record });
                }
                // A miss keeps its place with an error, until its tile is done.
                slot.prompt_logprobs.push(known.ok_or(RowError::NoSuchRow { row: position, rows: 0 }));
            }
        }
        for tile in misses.chunks(decoder.prompt_tile_rows()) {
            self.score_tile(decoder, tile, sequences, report)?;
        }
        report.projected_prompt_rows = misses.len();
        if work.iter().any(|work| !work.scoring.is_empty()) {
            report.logprobs += start.elapsed().saturating_sub(report.forward - forward_before);
        }
        Ok(())
    }

    fn score_tile<B: Backend>(
        &mut self,
        decoder: &mut Decoder<B>,
        tile: &[Miss],
        sequences: &mut [Slot],
        report: &mut StepReport,
    ) -> backend::Result<()> {
        let start = Instant::now();
        decoder.project_prompt(&tile.iter().map(|miss| miss.cache_slot).collect::<Vec<_>>());
        report.forward += start.elapsed();

        let spec_of = |slot: &Slot| LogprobSpec::clone(slot.prompt_spec().expect("only a scoring sequence misses"));
        let row_of = |(row, miss): (usize, &Miss)| {
            let (slot, mut spec) = (&sequences[miss.sequence], spec_of(&sequences[miss.sequence]));
            spec.top = spec.top.max(REMEMBERED_TOP);
            PromptRow { row, token: slot.tokens[miss.position + 1], spec, logprobs: None }
        };
        let mut rows: Vec<_> = tile.iter().enumerate().map(row_of).collect();
        decoder.score_prompt(&mut rows)?;
        for (miss, row) in tile.iter().zip(rows) {
            let slot = &mut sequences[miss.sequence];
            let record = row.logprobs.expect("the back end scores every row").map(|record| {
                self.remember(miss.cache_slot, &record);
                let asked = best_of(&record, spec_of(slot).top);
                TokenLogprobs { named: record.named, ..asked }
            });
            slot.prompt_logprobs[miss.record] = record;
        }
        Ok(())
    }
}

/// Without the named tokens.
fn best_of(record: &TokenLogprobs, top: usize) -> TokenLogprobs {
    TokenLogprobs { chosen: record.chosen, top: record.top.iter().take(top).copied().collect(), named: Vec::new() }
}
