//! Records each emitted token's logprobs from the row that decided it.

use super::rows::Row;
use super::sampler::Pick;
use crate::kernels::{self, Ranked};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogprobMode {
    /// The model's own distribution, before any processor.
    Raw,
    /// The distribution that the token was drawn from; for a greedy request, before temperature and cutoffs.
    Processed,
}

#[derive(Clone, Debug)]
pub struct LogprobSpec {
    pub mode: LogprobMode,
    pub top: usize,
}

impl LogprobSpec {
    pub fn top(mode: LogprobMode, top: usize) -> Self {
        Self { mode, top }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Alternative {
    pub id: u32,
    pub logprob: f32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TokenLogprobs {
    pub chosen: Alternative,
    /// Best first, ties by rising id. Impossible tokens are left out.
    pub top: Vec<Alternative>,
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

/// A row's logits as log-probabilities.
struct Normalized<'a> {
    row: Row<'a>,
    temperature: f64,
    log_total: f64,
    /// The only possible ids, rising; none if all are.
    survivors: Option<&'a [u32]>,
}

impl<'a> Normalized<'a> {
    fn whole(row: Row<'a>, scratch: &mut CollectorScratch) -> Self {
        Self { row, temperature: 1.0, log_total: libm::log(row.weigh(1.0, &mut scratch.weights)), survivors: None }
    }

    fn of(pick: &Pick<'a>, mode: LogprobMode, scratch: &mut CollectorScratch) -> Self {
        match (mode, &pick.draw) {
            (LogprobMode::Raw, _) => Self::whole(pick.raw, scratch),
            (LogprobMode::Processed, None) => Self::whole(pick.processed, scratch),
            (LogprobMode::Processed, Some(draw)) => {
                let sum = |ids: &[u32]| ids.iter().map(|&id| f64::from(draw.weights[id as usize])).sum();
                let log_total = libm::log(draw.survivors.map_or(draw.total, sum));
                Self { row: pick.processed, temperature: draw.temperature.into(), log_total, survivors: draw.survivors }
            }
        }
    }

    fn allows(&self, id: u32) -> bool {
        self.survivors.is_none_or(|ids| ids.binary_search(&id).is_ok())
    }

    fn alternative(&self, id: u32) -> Alternative {
        let gap = f64::from(self.row.logits()[id as usize]) - f64::from(self.row.peak());
        let logprob =
            if self.allows(id) { (gap / self.temperature - self.log_total) as f32 } else { f32::NEG_INFINITY };
        Alternative { id, logprob }
    }

    fn describe(&self, token: u32, top: usize, scratch: &mut CollectorScratch) -> TokenLogprobs {
        kernels::top_k(self.row.isa(), self.row.logits(), top, &mut scratch.ranked);
        let possible = scratch.ranked.iter().filter(|ranked| self.allows(ranked.id));
        TokenLogprobs {
            chosen: self.alternative(token),
            top: possible.map(|ranked| self.alternative(ranked.id)).collect(),
        }
    }
}

/// One slot's records for the step in progress.
pub struct LogprobCollector {
    spec: LogprobSpec,
    records: Vec<TokenLogprobs>,
}

impl LogprobCollector {
    pub fn new(spec: LogprobSpec) -> Self {
        Self { spec, records: Vec::new() }
    }

    pub(super) fn record(&mut self, pick: &Pick, scratch: &mut CollectorScratch) {
        let row = Normalized::of(pick, self.spec.mode, scratch);
        self.records.push(row.describe(pick.token, self.spec.top, scratch));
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
