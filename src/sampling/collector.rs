//! Records each token's logprobs from the row that it was sampled from. A prompt token uses the row that predicts it.

use super::layout::RowError;
use super::logprobs::{LogprobSpec, TokenLogprobs};
use super::params::SamplingParams;
use super::report::{Report, ReportJob};

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{records} logprob records don't match the {tokens} tokens that were emitted")]
pub struct RecordMismatch {
    records: usize,
    tokens: usize,
}

/// Holds one sequence's records for the step in progress.
pub struct LogprobCollector {
    spec: LogprobSpec,
    records: Vec<TokenLogprobs>,
}

impl LogprobCollector {
    pub fn new(spec: LogprobSpec) -> Self {
        Self { spec, records: Vec::new() }
    }

    /// Says what a back end must report about the row from which `token` was picked with `params`.
    pub fn job(&self, token: u32, params: &SamplingParams) -> ReportJob<'_> {
        ReportJob::for_pick(&self.spec, token, params)
    }

    /// Records the logprobs of `token`. `report` must answer [`Self::job`] for the same token.
    pub fn record(&mut self, token: u32, params: &SamplingParams, report: Report) {
        let record = self.job(token, params).logprobs(report);
        self.records.push(record);
    }

    /// Takes the records, and fails unless they match `tokens` one for one. This check keeps a token from being served
    /// with another token's logprobs.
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
    /// The back end fills this in, through [`Self::record`].
    pub logprobs: Option<Result<TokenLogprobs, RowError>>,
}

impl PromptRow {
    pub fn job(&self) -> ReportJob<'_> {
        ReportJob::for_prompt(&self.spec, self.token)
    }

    /// Stores the row's logprobs or its error. `report` must answer [`Self::job`].
    pub fn record(&mut self, report: Result<Report, RowError>) {
        self.logprobs = Some(report.map(|report| self.job().logprobs(report)));
    }
}
