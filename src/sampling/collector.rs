//! Records each token's logprobs from the row that decided it, or in a prompt, that predicted it.

use super::normalized::Normalized;
use super::rows::{HostLogits, RowError};
use super::sampler::Pick;
use crate::kernels::{self, Ranked};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogprobMode {
    /// The model's own distribution, before any processor.
    Raw,
    /// The distribution that the token was drawn from; for a greedy request, before temperature and cutoffs.
    Processed,
    /// Processed, with every token that could have been drawn. A greedy request could draw only one.
    Support,
}

#[derive(Clone, Debug)]
pub struct LogprobSpec {
    pub mode: LogprobMode,
    pub top: usize,
    /// Tokens to report whatever their rank.
    pub named_ids: Vec<u32>,
}

impl LogprobSpec {
    /// The most logprobs in one record, a support aside.
    pub fn cells(&self) -> usize {
        1 + self.top + self.named_ids.len()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Alternative {
    pub id: u32,
    pub logprob: f32,
    /// From 1. In a ranked list it is the place; elsewhere, ties count as above.
    pub rank: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TokenLogprobs {
    pub chosen: Alternative,
    /// Best first, ties by rising id, without impossible tokens. In [`LogprobMode::Support`], all possible ones.
    pub top: Vec<Alternative>,
    pub named: Vec<Alternative>,
}

impl TokenLogprobs {
    pub fn cells(&self) -> usize {
        1 + self.top.len() + self.named.len()
    }

    /// The named tokens if there are any, else the best `top`.
    pub fn alternatives(&self, top: usize) -> &[Alternative] {
        if self.named.is_empty() { &self.top[..top.min(self.top.len())] } else { &self.named }
    }

    /// The chosen token, and then the others of `alternatives`.
    pub fn chosen_first<'a>(&self, alternatives: &'a [Alternative]) -> impl Iterator<Item = Alternative> + use<'a> {
        let chosen = self.chosen;
        std::iter::once(chosen).chain(alternatives.iter().copied().filter(move |other| other.id != chosen.id))
    }

    fn new(distribution: &Normalized, token: u32, spec: &LogprobSpec, ranked: &mut Vec<Ranked>) -> Self {
        let (isa, logits) = (distribution.row.isa(), distribution.row.logits());
        let lone = |id: u32| Alternative {
            id,
            logprob: if distribution.allows(id) { distribution.logprob(id) as f32 } else { f32::NEG_INFINITY },
            rank: kernels::count_at_least(isa, logits, logits[id as usize]) as u32,
        };
        let top = if spec.mode == LogprobMode::Support { logits.len() } else { spec.top };
        // Survivors are the best of the row, so they are a prefix of its ranking.
        kernels::top_k(isa, logits, distribution.survivors.map_or(top, |ids| ids.len().min(top)), ranked);
        let listed = |(&Ranked { id, .. }, rank)| Alternative { id, logprob: distribution.logprob(id) as f32, rank };
        Self {
            chosen: lone(token),
            top: ranked.iter().zip(1..).map(listed).collect(),
            named: spec.named_ids.iter().map(|&id| lone(id)).collect(),
        }
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{records} logprob records don't match the {tokens} tokens that were emitted")]
pub struct RecordMismatch {
    records: usize,
    tokens: usize,
}

#[derive(Default)]
pub struct CollectorScratch {
    weights: Vec<f32>,
    ranked: Vec<Ranked>,
}

/// One slot's records for the step in progress.
pub struct LogprobCollector {
    pub(super) spec: LogprobSpec,
    pub(super) records: Vec<TokenLogprobs>,
}

impl LogprobCollector {
    pub fn new(spec: LogprobSpec) -> Self {
        Self { spec, records: Vec::new() }
    }

    pub(super) fn record(&mut self, pick: &Pick, scratch: &mut CollectorScratch) {
        let distribution = match (self.spec.mode, &pick.draw) {
            (LogprobMode::Raw, _) => Normalized::whole(pick.raw, &mut scratch.weights),
            (_, Some(draw)) => Normalized::drawn(pick.processed, draw),
            (LogprobMode::Processed, None) => Normalized::whole(pick.processed, &mut scratch.weights),
            (LogprobMode::Support, None) => Normalized::certain(pick.processed, &pick.token),
        };
        self.records.push(TokenLogprobs::new(&distribution, pick.token, &self.spec, &mut scratch.ranked));
    }

    /// Hands over the records, if they are exactly those of `tokens`: shifted probabilities are never served.
    pub fn take(&mut self, tokens: &[u32]) -> Result<Vec<TokenLogprobs>, RecordMismatch> {
        let records = std::mem::take(&mut self.records);
        if records.iter().map(|record| &record.chosen.id).eq(tokens) {
            Ok(records)
        } else {
            Err(RecordMismatch { records: records.len(), tokens: tokens.len() })
        }
    }
}

/// A prompt token, and the row that predicts it.
pub struct PromptRow {
    pub row: usize,
    pub token: u32,
    pub spec: LogprobSpec,
    pub logprobs: Option<Result<TokenLogprobs, RowError>>,
}

impl PromptRow {
    pub(super) fn score(&mut self, logits: HostLogits, CollectorScratch { weights, ranked }: &mut CollectorScratch) {
        let describe = |row| TokenLogprobs::new(&Normalized::whole(row, weights), self.token, &self.spec, ranked);
        self.logprobs = Some(logits.row(self.row).map(describe));
    }
}
