//! Reads the final hidden states of scored prompt rows, for the requests that pool them, and applies a classifier's
//! head to them.

use std::time::Instant;

use super::sequence::PlannedSequence;
use crate::backend::{self, Backend};
use crate::engine::output::PromptScore;
use crate::engine::request::{ScoreKind, ValidRequest};
use crate::engine::runner::ModelRunner;
use crate::model::Head;
use crate::sampling::RowError;
use crate::tensor::cache_slot;

/// Fills the `prompt_scores` of each sequence whose scheduled `scoring` positions don't go through the LM head.
pub fn pool_prompts<B: Backend>(runner: &mut ModelRunner<B>, sequences: &mut [PlannedSequence]) -> backend::Result<()> {
    let mut owners = Vec::new();
    let mut slots = Vec::new();
    for (index, PlannedSequence { state, work, .. }) in sequences.iter().enumerate() {
        if !state.request.outputs.projects_prompt_rows() {
            slots.extend(work.scoring.clone().map(|position| cache_slot(&work.page_table.pages, position)));
            owners.resize(slots.len(), index);
        }
    }
    let model_head = runner.network.score_head.clone();
    let tile_rows = runner.prompt_tile_rows();
    for (owners, slots) in owners.chunks(tile_rows).zip(slots.chunks(tile_rows)) {
        let states = runner.final_states(slots)?;
        for (&owner, state) in owners.iter().zip(states.chunks_exact(states.len() / slots.len())) {
            let began = Instant::now();
            let values = pooled_values(&sequences[owner].state.request, model_head.as_deref(), state);
            let is_finite = values.iter().all(|value| value.is_finite());
            let score = PromptScore { values, ..PromptScore::default() };
            let score = if is_finite { Ok(score) } else { Err(RowError::NotFinite) };
            sequences[owner].prompt_scores.push(score);
            sequences[owner].scoring_time += began.elapsed();
        }
    }
    Ok(())
}

fn pooled_values(request: &ValidRequest, model_head: Option<&Head>, state: &[f32]) -> Vec<f32> {
    if !matches!(request.outputs.prompt_scores.as_ref().map(|scores| &scores.kind), Some(ScoreKind::Head)) {
        return state.to_vec();
    }
    let adapter_head = request.applied_adapter().and_then(|adapter| adapter.head.as_deref());
    adapter_head.or(model_head).expect("validation found a head, and no update removes one").logits(state)
}
