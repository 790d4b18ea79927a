//! Chooses one sequence's tokens, a row at a time.

use std::collections::HashMap;
use std::sync::Arc;

use super::cutoffs;
use super::noise::NoiseKey;
use super::params::SamplingParams;
use super::race::{lead, race};
use super::rows::{Row, RowError};
use crate::kernels::{self, Ranked};

/// A lead of this many logits is as safe as any.
const MAX_LEAD: f32 = 8.0;

#[derive(Default)]
pub struct SamplerScratch {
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
    params: Arc<SamplingParams>,
    key: NoiseKey,
    generated: usize,
    /// How often each token was generated; zero for one that is only in the prompt. Empty without penalties.
    counts: HashMap<u32, u32>,
    measures_lead: bool,
}

impl RowSampler {
    /// `choice` is the index among the choices of one prompt.
    pub fn new(params: Arc<SamplingParams>, choice: usize, prompt: &[u32]) -> Self {
        let mut key = NoiseKey::new(params.seed, choice);
        prompt.iter().for_each(|&token| key.absorb(token));
        let penalized = if params.repetition_penalty == 1.0 { &[] } else { prompt };
        let counts = penalized.iter().map(|&token| (token, 0)).collect();
        Self { key, generated: 0, counts, params, measures_lead: false }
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
        let SamplerScratch { processed, weights, ranked, ids } = scratch;
        let processed = self.process(raw, processed)?;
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
        self.key.absorb(pick.token);
        self.generated += 1;
        if self.params.has_penalties() {
            *self.counts.entry(pick.token).or_default() += 1;
        }
        Ok(pick)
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

    fn process<'a>(&self, raw: Row<'a>, buffer: &'a mut Vec<f32>) -> Result<Row<'a>, RowError> {
        let params = &*self.params;
        let banned = if self.generated < params.min_tokens { &params.ending_ids[..] } else { &[] };
        if params.allowed_ids.is_none() && params.logit_bias.is_empty() && banned.is_empty() && self.counts.is_empty() {
            return Ok(raw);
        }
        raw.edited(buffer, |logits| {
            if let Some(allowed) = &params.allowed_ids {
                logits.fill(f32::NEG_INFINITY);
                allowed.iter().for_each(|&id| logits[id as usize] = raw.logits()[id as usize]);
            }
            params.logit_bias.iter().for_each(|&(id, bias)| logits[id as usize] += bias);
            banned.iter().for_each(|&id| logits[id as usize] = f32::NEG_INFINITY);
            for (&id, &count) in &self.counts {
                let logit = &mut logits[id as usize];
                if *logit == f32::NEG_INFINITY {
                    continue;
                }
                let penalty = params.repetition_penalty;
                *logit = (if *logit > 0.0 { *logit / penalty } else { *logit * penalty }).clamp(f32::MIN, f32::MAX);
                if count > 0 {
                    *logit -= params.frequency_penalty * count as f32;
                    *logit -= params.presence_penalty;
                }
            }
        })
    }
}
