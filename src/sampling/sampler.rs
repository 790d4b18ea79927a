//! One sequence's sampling state. With a row of logits, it is all that a back end needs to pick the next token.

use std::collections::HashMap;
use std::sync::Arc;

use super::edits::{Edit, RowEdits};
use super::layout::RowError;
use super::noise::NoiseKey;
use super::params::SamplingParams;
use crate::grammar::Constraint;
use crate::text::{BudgetDemand, ThinkingBudget};

/// A pick's lead is capped at this many logits, because a larger lead makes a draft no more likely to be accepted.
const MAX_LEAD: f32 = 8.0;

#[derive(Clone, Copy)]
pub struct Pick {
    pub token: u32,
    /// The margin by which the token won: how far another token's logit would have to rise for that token to be picked.
    /// It is zero unless the sampler comes from [`RowSampler::fork`].
    pub lead: f32,
}

#[derive(Clone)]
pub struct RowSampler {
    params: Arc<SamplingParams>,
    key: NoiseKey,
    generated: usize,
    /// Counts how often each token was generated, with zero for one that is only in the prompt. The map is empty if no
    /// penalty is on.
    counts: HashMap<u32, u32>,
    /// The reply's last tokens, as many as the longest bad word has.
    recent: Vec<u32>,
    /// The constraint sees only tokens that were picked, so a rejected draft leaves nothing in it to roll back.
    constraint: Option<Constraint>,
    thinking_budget: Option<ThinkingBudget>,
    measures_lead: bool,
    /// If a drafter sets this, the next pick is limited to these tokens.
    candidates: Option<Vec<u32>>,
}

impl RowSampler {
    /// `choice` is the index among the choices of one prompt.
    pub fn new(params: Arc<SamplingParams>, choice: usize, prompt: &[u32]) -> Self {
        Self::with_seed(params.seed, params, choice, prompt)
    }

    /// Does what [`Self::new`] does, but uses `seed` instead of `params.seed`.
    pub fn with_seed(seed: u64, params: Arc<SamplingParams>, choice: usize, prompt: &[u32]) -> Self {
        let mut key = NoiseKey::new(seed, choice);
        prompt.iter().for_each(|&token| key.absorb(token));
        let penalized = if params.repetition_penalty == 1.0 { &[] } else { prompt };
        let counts = penalized.iter().map(|&token| (token, 0)).collect();
        Self {
            key,
            generated: 0,
            counts,
            recent: Vec::new(),
            params,
            constraint: None,
            thinking_budget: None,
            measures_lead: false,
            candidates: None,
        }
    }

    pub fn with_constraint(self, constraint: Option<Constraint>) -> Self {
        Self { constraint, ..self }
    }

    pub fn with_thinking_budget(self, thinking_budget: Option<ThinkingBudget>) -> Self {
        Self { thinking_budget, ..self }
    }

    /// Returns the next tokens for as long as a grammar leaves no choice.
    pub fn forced_tokens(&self) -> &[u32] {
        self.constraint.as_ref().map_or(&[], Constraint::forced_tokens)
    }

    /// Returns a copy for a draft model. It applies the same noise and options to the draft model's rows, and so tends
    /// to pick the same tokens.
    pub fn fork(&self) -> Self {
        Self { measures_lead: true, ..self.clone() }
    }

    pub fn set_candidates(&mut self, candidates: Option<Vec<u32>>) {
        self.candidates = candidates;
    }

    /// Returns the memory that the grammar's state has gained since the last call.
    pub fn take_grammar_growth(&mut self) -> usize {
        self.constraint.as_mut().map_or(0, Constraint::take_growth)
    }

    pub fn is_greedy(&self) -> bool {
        self.params.is_greedy()
    }

    /// Returns whether a reply usually ends at `token`.
    pub fn is_end_token(&self, token: u32) -> bool {
        self.params.ending_ids.contains(&token)
    }

    /// Returns true if the reply has a grammar, and is not yet a whole match of it.
    fn is_inside_grammar(&mut self) -> bool {
        self.constraint.as_mut().is_some_and(|constraint| !constraint.is_complete())
    }

    pub fn params(&self) -> &Arc<SamplingParams> {
        &self.params
    }

    /// Returns the key for the noise of the next row.
    pub fn noise_key(&self) -> NoiseKey {
        self.key
    }

    /// Returns how far a pick's lead is to be measured, or `None` if it isn't wanted.
    pub fn max_lead(&self) -> Option<f32> {
        self.measures_lead.then_some(MAX_LEAD)
    }

    /// Returns whether the grammar, if there is one, allows `token` next.
    pub fn grammar_allows(&mut self, token: u32) -> Result<bool, RowError> {
        let Some(constraint) = &mut self.constraint else { return Ok(true) };
        let mut mask = Vec::new();
        constraint.write_mask(&mut mask)?;
        Ok(mask[token as usize / 32] >> (token % 32) & 1 == 1)
    }

    /// Moves past a generated token. Returns false if it is a stop id that an unfinished grammar demanded, and so
    /// doesn't end the reply.
    pub fn accept_token(&mut self, token: u32) -> bool {
        let is_held_stop = self.is_end_token(token) && self.is_inside_grammar();
        self.advance(token);
        !is_held_stop
    }

    /// Moves past `token`, which the current row's edits must allow.
    pub(super) fn advance(&mut self, token: u32) {
        self.key.absorb(token);
        self.generated += 1;
        if self.params.has_penalties() {
            *self.counts.entry(token).or_default() += 1;
        }
        if let Some(longest) = self.params.bad_words.iter().map(Vec::len).max() {
            self.recent.push(token);
            self.recent.drain(..self.recent.len().saturating_sub(longest));
        }
        if let Some(constraint) = &mut self.constraint {
            constraint.advance(token);
        }
        if let Some(budget) = &mut self.thinking_budget {
            budget.advance(token);
        }
    }

    /// Writes the mask, bias and penalties of the next row.
    pub fn next_edits(&mut self, vocabulary: usize, out: &mut RowEdits) -> Result<(), RowError> {
        let params = &*self.params;
        let RowEdits { mask, edits } = out;
        mask.clear();
        let mut may_end = self.generated >= params.min_tokens;
        if let Some(constraint) = &mut self.constraint {
            constraint.write_mask(mask)?;
            // The ending ids are held back in the middle of a grammar too, but never if it allows nothing else.
            may_end = (may_end && constraint.is_complete()) || allows_only(mask, &params.ending_ids);
        }
        let demand = self.thinking_budget.as_ref().and_then(ThinkingBudget::demand);
        let only = if let Some(BudgetDemand::Only(id)) = demand { Some(vec![id]) } else { None };
        for allowed in params.allowed_ids.iter().chain(&self.candidates).chain(&only) {
            let mut bits = vec![0; vocabulary.div_ceil(32)];
            for &id in allowed {
                bits[id as usize / 32] |= 1 << (id % 32);
            }
            bits.iter_mut().zip(&*mask).for_each(|(bits, so_far)| *bits &= so_far);
            *mask = bits;
        }

        edits.clear();
        edits.extend(params.logit_bias.iter().map(|&(id, bias)| Edit { bias, ..Edit::none(id) }));
        edits.extend(params.suppressed_ids.iter().map(|&id| Edit::ban(id)));
        for (&last, beginning) in params.bad_words.iter().filter_map(|word| word.split_last()) {
            if self.recent.ends_with(beginning) {
                edits.push(Edit::ban(last));
            }
        }
        if let Some(BudgetDemand::AnyBut(id)) = demand {
            edits.push(Edit::ban(id));
        }
        if !may_end {
            edits.extend(params.ending_ids.iter().map(|&id| Edit::ban(id)));
        }
        let may_repeat = !edits.is_empty();
        edits.extend(self.counts.iter().map(|(&id, &count)| {
            let subtracted = [params.frequency_penalty * count as f32, params.presence_penalty];
            let subtracted = if count > 0 { subtracted } else { [0.0; 2] };
            Edit { repetition: Some(params.repetition_penalty), subtracted, ..Edit::none(id) }
        }));
        if may_repeat {
            // Merge the edits of each id. The sort is stable, so an id's penalties come last and survive the merge.
            edits.sort_by_key(|edit| edit.id);
            edits.dedup_by(|later, first| {
                if later.id == first.id {
                    *first = Edit { bias: first.bias + later.bias, ..*later };
                }
                later.id == first.id
            });
        }
        Ok(())
    }
}

/// Returns true if every token that `mask` allows is one of `ids`.
fn allows_only(mask: &[u32], ids: &[u32]) -> bool {
    let is_listed = |(index, &word): (usize, &u32)| {
        word == 0 || (0..32).all(|bit| word >> bit & 1 == 0 || ids.contains(&(32 * index as u32 + bit)))
    };
    mask.iter().enumerate().all(is_listed)
}
