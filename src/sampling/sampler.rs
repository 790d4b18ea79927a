//! Chooses one sequence's tokens, a row at a time.

use std::collections::HashMap;
use std::sync::Arc;

use super::cutoffs;
use super::edits::{Edit, RowEdits};
use super::noise::NoiseKey;
use super::params::SamplingParams;
use super::race::{lead, race};
use super::rows::{Row, RowError};
use crate::grammar::Constraint;
use crate::kernels::{self, Ranked};

/// A lead of this many logits is as safe as any.
pub(super) const MAX_LEAD: f32 = 8.0;

#[derive(Default)]
pub struct SamplerScratch {
    edits: RowEdits,
    processed: Vec<f32>,
    weights: Vec<f32>,
    ranked: Vec<Ranked>,
    ids: Vec<u32>,
}

/// A chosen token, with the row that decided it and the distribution that it was drawn from.
pub struct Pick<'a> {
    pub token: u32,
    /// How far another token's logit would have to rise for it to be picked. Zero unless the sampler is a fork.
    pub lead: f32,
    pub(super) raw: Row<'a>,
    /// After bias and penalties.
    pub(super) processed: Row<'a>,
    /// None for a greedy pick.
    pub(super) draw: Option<Draw<'a>>,
}

pub(super) struct Draw<'a> {
    pub temperature: f32,
    pub weights: &'a [f32],
    /// Of all `weights`, cut or not.
    pub total: f64,
    /// The ids that passed the cutoffs, rising; none if no cutoff is on.
    pub survivors: Option<&'a [u32]>,
}

pub enum Check<'a> {
    Kept(Pick<'a>),
    Replaced(Pick<'a>),
}

#[derive(Clone)]
pub struct RowSampler {
    pub(super) params: Arc<SamplingParams>,
    pub(super) key: NoiseKey,
    generated: usize,
    /// How often each token was generated; zero for one that is only in the prompt. Empty without penalties.
    counts: HashMap<u32, u32>,
    /// It sees only tokens that were picked, so a refused draft leaves nothing in it to roll back.
    constraint: Option<Constraint>,
    pub(super) measures_lead: bool,
}

impl RowSampler {
    /// `choice` is the index among the choices of one prompt.
    pub fn new(params: Arc<SamplingParams>, choice: usize, prompt: &[u32]) -> Self {
        let mut key = NoiseKey::new(params.seed, choice);
        prompt.iter().for_each(|&token| key.absorb(token));
        let penalized = if params.repetition_penalty == 1.0 { &[] } else { prompt };
        let counts = penalized.iter().map(|&token| (token, 0)).collect();
        Self { key, generated: 0, counts, params, constraint: None, measures_lead: false }
    }

    pub fn under(self, constraint: Option<Constraint>) -> Self {
        Self { constraint, ..self }
    }

    /// The next tokens, as far as a grammar leaves no choice.
    pub fn forced_tokens(&self) -> &[u32] {
        self.constraint.as_ref().map_or(&[], Constraint::forced_tokens)
    }

    /// For a draft model: it meets the same noise and options on its own rows, and so tends to the same picks.
    pub fn fork(&self) -> Self {
        Self { measures_lead: true, ..self.clone() }
    }

    pub fn is_greedy(&self) -> bool {
        self.params.is_greedy()
    }

    /// Whether a reply usually ends at `token`.
    pub fn ends_with(&self, token: u32) -> bool {
        self.params.ending_ids.contains(&token)
    }

    /// Chooses the next token and moves past it.
    pub fn pick<'a>(&mut self, raw: Row<'a>, scratch: &'a mut SamplerScratch) -> Result<Pick<'a>, RowError> {
        let SamplerScratch { edits, processed, weights, ranked, ids } = scratch;
        self.next_edits(raw.logits().len(), edits)?;
        let processed = if edits.is_empty() { raw } else { raw.edited(processed, |logits| edits.apply(logits))? };
        let mut pick = Pick { token: processed.argmax(ids), lead: 0.0, raw, processed, draw: None };
        if !self.is_greedy() {
            let temperature = self.params.temperature;
            let total = processed.weigh(temperature, weights);
            let cut = cutoffs::apply(&self.params, processed, (weights, total), ranked, ids);
            let survivors = cut.then_some(&ids[..]);
            pick.token = race(self.key.noise(), weights, survivors, pick.token);
            if self.measures_lead {
                // Past this, a weight is zero in f32.
                let most = f64::from(MAX_LEAD / temperature).min(100.0);
                pick.lead = lead(self.key.noise(), weights, survivors, pick.token, most) as f32 * temperature;
            }
            pick.draw = Some(Draw { temperature, weights, total, survivors });
        } else if self.measures_lead {
            kernels::top_k(processed.isa(), processed.logits(), 2, ranked);
            pick.lead = ranked.get(1).map_or(MAX_LEAD, |second| (processed.peak() - second.value).min(MAX_LEAD));
        }
        self.advance(pick.token);
        Ok(pick)
    }

    /// Moves past a token that its edits allow.
    pub(super) fn advance(&mut self, token: u32) {
        self.key.absorb(token);
        self.generated += 1;
        if self.params.has_penalties() {
            *self.counts.entry(token).or_default() += 1;
        }
        self.constraint.iter_mut().for_each(|constraint| constraint.advance(token));
    }

    /// Picks as if there were no draft, so that the output can't depend on the drafter.
    pub fn check<'a>(
        &mut self,
        row: Row<'a>,
        draft: u32,
        scratch: &'a mut SamplerScratch,
    ) -> Result<Check<'a>, RowError> {
        let pick = self.pick(row, scratch)?;
        Ok(if pick.token == draft { Check::Kept(pick) } else { Check::Replaced(pick) })
    }

    /// For the next row.
    pub(super) fn next_edits(&mut self, vocabulary: usize, out: &mut RowEdits) -> Result<(), RowError> {
        let (params, RowEdits { mask, edits }) = (&*self.params, out);
        mask.clear();
        if let Some(constraint) = &mut self.constraint {
            constraint.write_mask(mask).map_err(RowError::Grammar)?;
        }
        if let Some(allowed) = &params.allowed_ids {
            let mut bits = vec![0; vocabulary.div_ceil(32)];
            allowed.iter().for_each(|&id| bits[id as usize / 32] |= 1 << (id % 32));
            bits.iter_mut().zip(&*mask).for_each(|(bits, of_grammar)| *bits &= of_grammar);
            *mask = bits;
        }

        edits.clear();
        edits.extend(params.logit_bias.iter().map(|&(id, bias)| Edit { bias, ..Edit::none(id) }));
        if self.generated < params.min_tokens {
            edits.extend(params.ending_ids.iter().map(|&id| Edit { bias: f32::NEG_INFINITY, ..Edit::none(id) }));
        }
        let may_repeat = !edits.is_empty();
        edits.extend(self.counts.iter().map(|(&id, &count)| {
            let subtracted = [params.frequency_penalty * count as f32, params.presence_penalty];
            let subtracted = if count > 0 { subtracted } else { [0.0; 2] };
            Edit { repetition: Some(params.repetition_penalty), subtracted, ..Edit::none(id) }
        }));
        if may_repeat {
            // The sort is stable, so an id's penalties come last.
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
