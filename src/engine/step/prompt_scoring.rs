//! Computes prompt logprobs. A position's logprobs come from the prompt logprob cache if they are there. Otherwise its
//! final hidden state goes through the LM head, in tiles of a bounded number of rows.

use std::time::{Duration, Instant};

use super::sequence::PlannedSequence;
use crate::backend::{self, Backend};
use crate::engine::cache::CACHED_TOP_LOGPROBS;
use crate::engine::output::PromptScore;
use crate::engine::request::ScoredRows;
use crate::engine::runner::ModelRunner;
use crate::sampling::{LogprobMode, LogprobSpec, PromptRow, RowError, TokenLogprobs};
use crate::tensor::cache_slot;

pub struct PromptScoring {
    pub projected_rows: usize,
    /// The time spent on logprobs, cached or computed. It excludes the LM head's projection.
    pub time: Duration,
}

/// A position whose logprobs are not cached, so it has to go through the LM head.
struct Miss {
    slot: usize,
    sequence: usize,
    position: usize,
}

/// Fills the `prompt_scores` of each sequence that wants logprobs at its scheduled `scoring` positions. Returns `None`
/// if there are none.
pub fn score_prompts<B: Backend>(
    runner: &mut ModelRunner<B>,
    sequences: &mut [PlannedSequence],
) -> backend::Result<Option<PromptScoring>> {
    let is_scored = |sequence: &PlannedSequence| {
        !sequence.work.scoring.is_empty() && sequence.state.request.outputs.projects_prompt_rows()
    };
    if !sequences.iter().any(is_scored) {
        return Ok(None);
    }
    let start = Instant::now();
    let mut misses = Vec::new();
    for (index, sequence) in sequences.iter_mut().enumerate().filter(|(_, sequence)| is_scored(sequence)) {
        let began = Instant::now();
        for position in sequence.work.scoring.clone() {
            let slot = cache_slot(&sequence.work.page_table.pages, position);
            let recall = |spec| runner.cache.cached_prompt_logprob(slot, sequence.state.tokens[position + 1], spec);
            let logprobs = spec_of(sequence).filter(|_| own_ids(sequence, position).is_empty()).and_then(recall);
            if logprobs.is_some() {
                sequence.prompt_scores.push(Ok(PromptScore { logprobs, ..PromptScore::default() }));
            } else {
                misses.push(Miss { slot, sequence: index, position });
                // An error stands in for a missing score until its tile has been computed.
                sequence.prompt_scores.push(Err(RowError::NoSuchRow { row: position, rows: 0 }));
            }
        }
        sequence.scoring_time = began.elapsed();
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
        let sequence = &sequences[miss.sequence];
        let (token, mut spec) = match spec_of(sequence) {
            Some(spec) => {
                let cached_top = spec.top.max(CACHED_TOP_LOGPROBS);
                (sequence.state.tokens[miss.position + 1], LogprobSpec { top: cached_top, ..spec.clone() })
            }
            // A row must name a token, although only the position's own ids and the best id are reported.
            None => (0, LogprobSpec::new(LogprobMode::Raw, 1)),
        };
        spec.named_ids.extend(own_ids(sequence, miss.position).iter().filter(|&&id| id != ScoredRows::PADDING));
        PromptRow { row, token, spec, logprobs: None }
    };
    let mut rows: Vec<_> = tile.iter().enumerate().map(row_of).collect();
    let slots: Vec<_> = tile.iter().map(|miss| miss.slot).collect();
    let time = runner.score_prompt(&slots, &mut rows)?;
    for (miss, row) in tile.iter().zip(rows) {
        let sequence = &mut sequences[miss.sequence];
        let score = row.logprobs.expect("the back end scores every row").map(|record| {
            let (named, own) = record.named.split_at(spec_of(sequence).map_or(0, |spec| spec.named_ids.len()));
            let logprobs = spec_of(sequence).map(|spec| {
                runner.cache.cache_prompt_logprob(miss.slot, &record);
                TokenLogprobs { named: named.to_vec(), ..record.only_best(spec.top) }
            });
            let mut own = own.iter().peekable();
            let logprob_of = |&id| own.next_if(|token| token.id == id).map_or(f32::NEG_INFINITY, |token| token.logprob);
            let values: Vec<f32> = own_ids(sequence, miss.position).iter().map(logprob_of).collect();
            let best_id = record.top.first().filter(|_| !values.is_empty()).map(|best| best.id);
            PromptScore { logprobs, values, best_id }
        });
        sequence.prompt_scores[miss.position - sequence.work.scoring.start] = score;
    }
    Ok(time)
}

fn spec_of(sequence: &PlannedSequence) -> Option<&LogprobSpec> {
    sequence.state.request.outputs.prompt_logprobs()
}

/// Returns the token ids that the request wants scored at this position alone.
fn own_ids(PlannedSequence { state, .. }: &PlannedSequence, position: usize) -> &[u32] {
    state.request.scored_rows(state.choice).map_or(&[], |rows| rows.token_ids_at(position))
}
