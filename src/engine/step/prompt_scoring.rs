//! Computes prompt logprobs. A position's logprobs come from the prompt logprob cache if they are there. Otherwise its
//! final hidden state goes through the LM head, in tiles of a bounded number of rows.

use std::time::{Duration, Instant};

use super::sequence::PlannedSequence;
use crate::backend::{self, Backend};
use crate::engine::cache::CACHED_TOP_LOGPROBS;
use crate::engine::runner::ModelRunner;
use crate::sampling::{LogprobSpec, PromptRow, RowError, TokenLogprobs};
use crate::tensor::cache_slot;

pub struct PromptScoring {
    pub projected_rows: usize,
    /// The time spent on logprobs, cached or computed. It excludes the LM head's projection.
    pub time: Duration,
}

/// A position whose logprobs are not cached, so it has to go through the LM head.
struct Miss {
    slot: usize,
    /// The token that follows the position.
    token: u32,
    sequence: usize,
    /// The position's index among the sequence's prompt logprobs of this step.
    record: usize,
}

/// Fills each sequence's `prompt_logprobs` for its scheduled `scoring` positions. Returns `None` if there are none.
pub fn score_prompts<B: Backend>(
    runner: &mut ModelRunner<B>,
    sequences: &mut [PlannedSequence],
) -> backend::Result<Option<PromptScoring>> {
    if sequences.iter().all(|sequence| sequence.work.scoring.is_empty()) {
        return Ok(None);
    }
    let start = Instant::now();
    let mut misses = Vec::new();
    for (sequence, PlannedSequence { state, work, prompt_logprobs, scoring_time, .. }) in
        sequences.iter_mut().enumerate()
    {
        let Some(spec) = state.request.outputs.prompt_logprobs() else { continue };
        let began = Instant::now();
        for (record, position) in work.scoring.clone().enumerate() {
            let slot = cache_slot(&work.page_table.pages, position);
            let token = state.tokens[position + 1];
            let known = runner.cache.cached_prompt_logprob(slot, token, spec);
            if known.is_none() {
                misses.push(Miss { slot, token, sequence, record });
            }
            // An error stands in for a missing score until its tile has been computed.
            prompt_logprobs.push(known.ok_or(RowError::NoSuchRow { row: position, rows: 0 }));
        }
        *scoring_time = began.elapsed();
    }
    let mut time = start.elapsed();
    for tile in misses.chunks(runner.prompt_tile_rows()) {
        let began = Instant::now();
        time += score_tile(runner, tile, sequences)?;
        let per_row = began.elapsed() / tile.len() as u32;
        for miss in tile {
            sequences[miss.sequence].scoring_time += per_row;
        }
    }
    Ok(Some(PromptScoring { projected_rows: misses.len(), time }))
}

fn score_tile<B: Backend>(
    runner: &mut ModelRunner<B>,
    tile: &[Miss],
    sequences: &mut [PlannedSequence],
) -> backend::Result<Duration> {
    let row_of = |(row, miss): (usize, &Miss)| {
        let mut spec = spec_of(&sequences[miss.sequence]).clone();
        spec.top = spec.top.max(CACHED_TOP_LOGPROBS);
        PromptRow { row, token: miss.token, spec, logprobs: None }
    };
    let mut rows: Vec<_> = tile.iter().enumerate().map(row_of).collect();
    let slots: Vec<_> = tile.iter().map(|miss| miss.slot).collect();
    let time = runner.score_prompt(&slots, &mut rows)?;
    for (miss, row) in tile.iter().zip(rows) {
        let sequence = &mut sequences[miss.sequence];
        sequence.prompt_logprobs[miss.record] = row.logprobs.expect("the back end scores every row").map(|record| {
            runner.cache.cache_prompt_logprob(miss.slot, &record);
            let asked = record.only_best(spec_of(sequence).top);
            TokenLogprobs { named: record.named, ..asked }
        });
    }
    Ok(time)
}

fn spec_of(sequence: &PlannedSequence) -> &LogprobSpec {
    sequence.state.request.outputs.prompt_logprobs().expect("only a scoring sequence misses")
}
