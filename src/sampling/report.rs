//! Chooses the distribution that each logprob mode reports, and turns a back end's sums into a record of logprobs.

use super::logprobs::{Alternative, LogprobMode, LogprobSpec, TokenLogprobs};
use super::params::SamplingParams;
use super::support::Support;

/// Turns a row's logits into logprobs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Softmax {
    peak: f64,
    temperature: f64,
    log_total: f64,
}

impl Softmax {
    /// `total` is the sum of `exp((logit - peak) / temperature)` over the possible tokens.
    pub fn new(peak: f32, temperature: f32, total: f64) -> Self {
        Self { peak: peak.into(), temperature: temperature.into(), log_total: libm::log(total) }
    }

    pub fn logprob(self, logit: f32) -> f64 {
        (f64::from(logit) - self.peak) / self.temperature - self.log_total
    }

    /// Returns the entropy, given the mean of `(logit - peak) / temperature` under this distribution.
    fn entropy(self, mean_exponent: f64) -> f64 {
        self.log_total - mean_exponent
    }
}

/// The distribution for which a back end computes the softmax.
#[derive(Clone, Copy, PartialEq)]
pub enum Distribution {
    /// The row as the model gave it.
    Raw,
    /// The row after masks, bias and penalties.
    Edited,
    /// The edited row at this temperature, limited to the tokens that passed `min_p`, `top_k` and `top_p`.
    Drawn { temperature: f32 },
}

impl Distribution {
    pub fn temperature(self) -> f32 {
        match self {
            Self::Raw | Self::Edited => 1.0,
            Self::Drawn { temperature } => temperature,
        }
    }
}

pub struct ReportJob<'a> {
    pub distribution: Distribution,
    pub token: u32,
    /// The back end lists this many top tokens, or fewer if fewer are possible.
    pub top: usize,
    pub named_ids: &'a [u32],
    pub with_entropy: bool,
    /// If this is true, the record puts all the mass on `token`, whatever the distribution says.
    is_certain: bool,
    mode: LogprobMode,
}

#[derive(Clone, Copy)]
pub struct RankedLogit {
    /// The logit is minus infinity for a token that the distribution rules out.
    pub logit: f32,
    /// The number of logits in the row that are at least as large as this token's.
    pub rank: u32,
}

/// A back end's answer to a [`ReportJob`].
pub struct Report {
    pub peak: f32,
    /// The sum of the softmax's numerators.
    pub total: f64,
    /// The sum of each numerator times its exponent. It is zero unless the job asks for the entropy.
    pub weighted_exponents: f64,
    pub chosen: RankedLogit,
    pub named: Vec<RankedLogit>,
    /// The best tokens' ids and logits. The best come first, and ties go by ascending id.
    pub top: Vec<(u32, f32)>,
}

impl<'a> ReportJob<'a> {
    pub(super) fn for_prompt(spec: &'a LogprobSpec, token: u32) -> Self {
        Self {
            distribution: Distribution::Raw,
            token,
            top: spec.top,
            named_ids: &spec.named_ids,
            with_entropy: spec.with_entropy,
            is_certain: false,
            mode: spec.mode,
        }
    }

    pub(super) fn for_pick(spec: &'a LogprobSpec, token: u32, params: &SamplingParams) -> Self {
        let raw = Self::for_prompt(spec, token);
        let drawn = Distribution::Drawn { temperature: params.temperature };
        match (spec.mode, params.is_greedy()) {
            (LogprobMode::Raw, _) => raw,
            (LogprobMode::Processed, true) => Self { distribution: Distribution::Edited, ..raw },
            (LogprobMode::Processed, false) => Self { distribution: drawn, ..raw },
            (LogprobMode::Support { .. }, true) => {
                Self { distribution: Distribution::Edited, top: 1, is_certain: true, ..raw }
            }
            (LogprobMode::Support { .. }, false) => Self { distribution: drawn, top: usize::MAX, ..raw },
        }
    }

    pub(super) fn logprobs(&self, report: Report) -> TokenLogprobs {
        let total = if self.is_certain { 1.0 } else { report.total };
        let softmax = Softmax::new(report.peak, self.distribution.temperature(), total);
        let entry = |id: u32, RankedLogit { logit, rank }| {
            let is_possible = !self.is_certain || id == self.token;
            Alternative {
                id,
                logprob: if is_possible { softmax.logprob(logit) as f32 } else { f32::NEG_INFINITY },
                rank,
            }
        };
        let mean_exponent = if self.is_certain { 0.0 } else { report.weighted_exponents / total };
        let mut record = TokenLogprobs {
            chosen: entry(self.token, report.chosen),
            top: Vec::new(),
            named: self.named_ids.iter().zip(report.named).map(|(&id, ranked)| entry(id, ranked)).collect(),
            support: None,
            entropy: self.with_entropy.then(|| softmax.entropy(mean_exponent) as f32),
        };
        if let LogprobMode::Support { with_logprobs } = self.mode {
            record.support = Some(Box::new(Support::new(report.top, softmax, with_logprobs)));
        } else {
            let ranked = report.top.into_iter().zip(1..);
            record.top = ranked.map(|((id, logit), rank)| entry(id, RankedLogit { logit, rank })).collect();
        }
        record
    }
}
