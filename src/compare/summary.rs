//! Statistics over all tokens, in constant memory.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use crate::backend::Divergence;

const FORMAT_VERSION: u32 = 1;
/// With this many histogram buckets in a decade, percentiles are within about 1% of the exact ones.
const BUCKETS_PER_DECADE: f64 = 128.0;
const MARGIN_EDGES: [f64; 7] = [0.0, 0.01, 0.1, 0.5, 1.0, 2.0, 5.0];

#[derive(Serialize)]
pub struct Setup {
    pub reference: String,
    pub candidate: String,
    pub window: usize,
    /// If this is set, KL is only a lower bound, computed from this many alternatives for each token.
    pub kl_top_k: Option<usize>,
}

/// A histogram of non-negative values, with logarithmically spaced buckets.
#[derive(Default)]
pub struct Histogram {
    zeros: u64,
    buckets: BTreeMap<i32, u64>,
    count: u64,
    sum: f64,
    max: f64,
}

impl Histogram {
    fn push(&mut self, value: f64) {
        let bucket = (value.log10() * BUCKETS_PER_DECADE).floor() as i32;
        *(if value > 0.0 { self.buckets.entry(bucket).or_default() } else { &mut self.zeros }) += 1;
        self.count += 1;
        self.sum += value;
        self.max = self.max.max(value);
    }

    /// Yields each bucket's middle value and count, in ascending order.
    pub fn values(&self) -> impl Iterator<Item = (f64, u64)> {
        let middle = |bucket: i32| 10_f64.powf((f64::from(bucket) + 0.5) / BUCKETS_PER_DECADE).min(self.max);
        std::iter::once((0.0, self.zeros))
            .chain(self.buckets.iter().map(move |(&bucket, &count)| (middle(bucket), count)))
    }

    fn spread(&self) -> Spread {
        let at = |share: f64| {
            let rank = (share * self.count as f64).ceil() as u64;
            let mut seen = 0;
            let reached = self.values().find(|(_, count)| {
                seen += count;
                seen >= rank
            });
            reached.map_or(self.max, |(value, _)| value)
        };
        Spread {
            mean: self.sum / self.count as f64,
            p50: at(0.5),
            p90: at(0.9),
            p99: at(0.99),
            p999: at(0.999),
            max: self.max,
        }
    }
}

#[derive(Serialize)]
pub struct Spread {
    mean: f64,
    p50: f64,
    p90: f64,
    p99: f64,
    p999: f64,
    max: f64,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Flips {
    pub margin_from: f64,
    pub margin_below: Option<f64>,
    pub tokens: u64,
    pub flips: u64,
}

impl Flips {
    pub fn label(&self) -> String {
        self.margin_below
            .map_or(format!("{} and up", self.margin_from), |below| format!("{} to {below}", self.margin_from))
    }
}

#[derive(Default)]
pub struct Tally {
    pub kl: Histogram,
    difference: Histogram,
    logprob_sums: [f64; 2],
    by_margin: [(u64, u64); MARGIN_EDGES.len()],
}

impl Tally {
    pub fn push(&mut self, Divergence { kl, logprobs, best_ids, margin }: Divergence) {
        self.kl.push(kl);
        self.difference.push((logprobs[1] - logprobs[0]).abs());
        self.logprob_sums = [0, 1].map(|side| self.logprob_sums[side] + logprobs[side]);
        let (tokens, flips) = &mut self.by_margin[MARGIN_EDGES.partition_point(|&edge| edge <= margin) - 1];
        *tokens += 1;
        *flips += u64::from(best_ids[0] != best_ids[1]);
    }

    /// Returns the statistics of the tokens so far, of which there must be at least one.
    pub fn summary(&self, setup: Setup) -> Summary {
        let tokens = self.kl.count;
        let [reference_perplexity, candidate_perplexity] =
            self.logprob_sums.map(|sum| (-sum / tokens as f64).exp().min(f64::MAX));
        let band = |(index, &(tokens, flips)): (usize, &(u64, u64))| Flips {
            margin_from: MARGIN_EDGES[index],
            margin_below: MARGIN_EDGES.get(index + 1).copied(),
            tokens,
            flips,
        };
        Summary {
            version: FORMAT_VERSION,
            kl_kind: if setup.kl_top_k.is_some() { "top_k_lower_bound" } else { "exact" },
            setup,
            tokens,
            kl: self.kl.spread(),
            absolute_logprob_difference: self.difference.spread(),
            top1_agreement: 1.0 - self.by_margin.iter().map(|(_, flips)| flips).sum::<u64>() as f64 / tokens as f64,
            reference_perplexity,
            candidate_perplexity,
            flips_by_margin: self.by_margin.iter().enumerate().map(band).collect(),
        }
    }
}

#[derive(Serialize)]
pub struct Summary {
    version: u32,
    #[serde(flatten)]
    pub setup: Setup,
    kl_kind: &'static str,
    tokens: u64,
    kl: Spread,
    absolute_logprob_difference: Spread,
    top1_agreement: f64,
    reference_perplexity: f64,
    candidate_perplexity: f64,
    pub flips_by_margin: Vec<Flips>,
}

/// Formats `value` with three significant digits. Only an exact zero is written as a plain `0`.
pub fn figure(value: f64) -> String {
    match value.abs() {
        0.0 => "0".to_owned(),
        // JSON has no infinity, so a figure that overflows is kept as the largest float.
        size if size.is_nan() || size >= f64::MAX => "no value".to_owned(),
        size @ 0.001..1e6 => format!("{value:.*}", (2.0 - size.log10().floor()).max(0.0) as usize),
        _ => format!("{value:.2e}"),
    }
}

impl Summary {
    /// Returns the summary as pairs of a label and a value, for the terminal or the report.
    pub fn facts(&self) -> Vec<(String, String)> {
        let spread = |Spread { mean, p50, p90, p99, p999, max }: &Spread| {
            let named = [("mean", mean), ("median", p50), ("p90", p90), ("p99", p99), ("p99.9", p999), ("max", max)];
            named.map(|(name, value)| format!("{name} {}", figure(*value))).join(", ")
        };
        let kl =
            self.setup.kl_top_k.map_or("KL in nats, exact".to_owned(), |k| format!("KL in nats, top-{k} lower bound"));
        let perplexity = |value: f64| if value < 1e6 { format!("{value:.4}") } else { figure(value) };
        let perplexities = format!(
            "reference {}, candidate {}",
            perplexity(self.reference_perplexity),
            perplexity(self.candidate_perplexity)
        );
        let facts = [
            ("Reference", self.setup.reference.clone()),
            ("Candidate", self.setup.candidate.clone()),
            ("Tokens scored", self.tokens.to_string()),
            (&kl, spread(&self.kl)),
            ("Size of logprob difference", spread(&self.absolute_logprob_difference)),
            ("Top-1 agreement", format!("{:.2}%", 100.0 * self.top1_agreement)),
            ("Perplexity", perplexities),
        ];
        facts.map(|(label, value)| (label.to_owned(), value)).into()
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.facts().iter().try_for_each(|(label, value)| writeln!(out, "{label:32}{value}"))?;
        writeln!(out, "Top-1 flips, by the reference's margin in nats")?;
        self.flips_by_margin
            .iter()
            .try_for_each(|band| writeln!(out, "  {:30}{} of {}", band.label(), band.flips, band.tokens))
    }
}
