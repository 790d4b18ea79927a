//! Chooses one sequence's tokens, a row at a time.

use std::collections::HashMap;
use std::sync::Arc;

use super::cutoffs;
use super::noise::NoiseKey;
use super::params::SamplingParams;
use super::race::race;
use super::rows::{Row, RowError};
use crate::kernels::Ranked;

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

pub struct RowSampler {
    params: Arc<SamplingParams>,
    key: NoiseKey,
    generated: usize,
    /// How often each token was generated; zero for one that is only in the prompt. Empty without penalties.
    counts: HashMap<u32, u32>,
}

impl RowSampler {
    /// `choice` is the index among the choices of one prompt.
    pub fn new(params: Arc<SamplingParams>, choice: usize, prompt: &[u32]) -> Self {
        let mut key = NoiseKey::new(params.seed, choice);
        prompt.iter().for_each(|&token| key.absorb(token));
        let penalized = if params.repetition_penalty == 1.0 { &[] } else { prompt };
        Self { key, generated: 0, counts: penalized.iter().map(|&token| (token, 0)).collect(), params }
    }

    pub fn is_greedy(&self) -> bool {
        self.params.is_greedy()
    }

    /// Chooses the next token and moves past it.
    pub fn pick<'a>(&mut self, raw: Row<'a>, scratch: &'a mut SamplerScratch) -> Result<Pick<'a>, RowError> {
        let SamplerScratch { processed, weights, ranked, ids } = scratch;
        let processed = self.process(raw, processed)?;
        let mut pick = Pick { token: processed.argmax(ids), raw, processed, draw: None };
        if !self.is_greedy() {
            let temperature = self.params.temperature;
            let total = processed.weigh(temperature, weights);
            let cut = cutoffs::apply(&self.params, processed, (weights, total), ranked, ids);
            let survivors = cut.then_some(&ids[..]);
            pick.token = race(self.key.noise(), weights, survivors, pick.token);
            pick.draw = Some(Draw { temperature, weights, total, survivors });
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
