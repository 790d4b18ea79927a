//! What a scenario measured, as a table or JSON.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::answers::Sample;
use crate::round::{Round, Side};
use crate::scenario::Measure;

const FORMAT_VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Report {
    version: u32,
    scenario: String,
    description: String,
    seed: u32,
    measure: Measure,
    sides: Vec<Measured>,
    /// The median over the rounds of the first side's throughput over the second's.
    ratio: Option<f64>,
}

#[derive(Serialize)]
struct Measured {
    scenario: String,
    url: String,
    per_second: f64,
    per_second_by_round: Vec<f64>,
    first_token_seconds: Percentiles,
    request_seconds: Percentiles,
    succeeded: usize,
    errors: BTreeMap<String, usize>,
}

#[derive(Serialize)]
struct Percentiles {
    p50: f64,
    p95: f64,
}

impl Percentiles {
    /// Interpolated between neighbours; zero if there are no values.
    fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut sorted: Vec<f64> = values.into_iter().collect();
        sorted.sort_by(f64::total_cmp);
        let at = |share: f64| {
            let place = share * sorted.len().checked_sub(1)? as f64;
            let (low, high) = (sorted[place.floor() as usize], sorted[place.ceil() as usize]);
            Some(low + (high - low) * place.fract())
        };
        Self { p50: at(0.5).unwrap_or(0.0), p95: at(0.95).unwrap_or(0.0) }
    }
}

impl Measured {
    fn new(scenario: &str, url: &str, measure: Measure, rounds: &[Round]) -> Self {
        let tokens = |sample: &Sample| match measure {
            Measure::Generated => sample.generated_tokens,
            Measure::Prompt => sample.computed_prompt_tokens,
            Measure::Requests => 1,
        };
        let rate =
            |round: &Round| round.outcomes.iter().flatten().map(tokens).sum::<u64>() as f64 / round.wall.as_secs_f64();
        let outcomes = || rounds.iter().flat_map(|round| &round.outcomes);
        let mut errors = BTreeMap::new();
        outcomes()
            .filter_map(|outcome| outcome.as_ref().err())
            .for_each(|error| *errors.entry(error.clone()).or_default() += 1);
        Self {
            scenario: scenario.to_owned(),
            url: url.to_owned(),
            per_second: Percentiles::of(rounds.iter().map(rate)).p50,
            per_second_by_round: rounds.iter().map(rate).collect(),
            first_token_seconds: Percentiles::of(outcomes().flatten().map(|sample| sample.first_token.as_secs_f64())),
            request_seconds: Percentiles::of(outcomes().flatten().map(|sample| sample.total.as_secs_f64())),
            succeeded: outcomes().flatten().count(),
            errors,
        }
    }
}

impl Report {
    pub fn new(sides: &[Side], seed: u32, rounds: &[Vec<Round>]) -> Self {
        let Side { name, scenario, .. } = sides[0];
        let measure =
            |(side, rounds): (&Side, &Vec<Round>)| Measured::new(side.name, &side.client.url, scenario.measure, rounds);
        let sides: Vec<_> = sides.iter().zip(rounds).map(measure).collect();
        Self {
            version: FORMAT_VERSION,
            scenario: name.to_owned(),
            description: scenario.description.clone(),
            seed,
            measure: scenario.measure,
            ratio: ratio(&sides),
            sides,
        }
    }

    pub fn failures(&self) -> usize {
        self.sides.iter().flat_map(|side| side.errors.values()).sum()
    }

    pub fn json(&self) -> String {
        serde_json::to_string(self).expect("a report has only string keys")
    }

    pub fn table(&self) -> String {
        let label = |side: &Measured| format!("{} at {}", side.scenario, side.url);
        let width = self.sides.iter().map(|side| label(side).len()).max().unwrap_or(0);
        let (unit, digits) = if self.measure == Measure::Requests { ("requests/s", 3) } else { ("tokens/s", 1) };
        let mut lines = vec![
            format!("{}: {} (seed {})", self.scenario, self.description, self.seed),
            format!("  {:width$}  {unit:>10}  first token p50/p95 s  request p50/p95 s  ok/failed", ""),
        ];
        for side @ Measured { per_second, first_token_seconds, request_seconds, succeeded, errors, .. } in &self.sides {
            let [first, whole] =
                [first_token_seconds, request_seconds].map(|times| format!("{:.3}/{:.3}", times.p50, times.p95));
            let counts = format!("{succeeded}/{}", errors.values().sum::<usize>());
            lines.push(format!(
                "  {:width$}  {per_second:10.digits$}  {first:>21}  {whole:>17}  {counts:>9}",
                label(side)
            ));
            lines.extend(errors.iter().map(|(error, count)| format!("    {count} failed: {error}")));
        }
        lines.extend(self.ratio.map(|ratio| format!("  ratio {ratio:.3}")));
        lines.join("\n")
    }
}

/// None without a second side, or if either side failed a request: their work would differ.
fn ratio(sides: &[Measured]) -> Option<f64> {
    let [ours, peer] = sides else { return None };
    let ratios = ours.per_second_by_round.iter().zip(&peer.per_second_by_round).map(|(a, b)| a / b);
    (ours.errors.is_empty() && peer.errors.is_empty()).then(|| Percentiles::of(ratios).p50)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn round(tokens: u64, seconds: u64) -> Round {
        let total = Duration::from_secs(seconds);
        let sample = Sample { first_token: total, total, computed_prompt_tokens: 7, generated_tokens: tokens };
        Round { outcomes: vec![Ok(sample)], wall: total }
    }

    #[test]
    fn the_ratio_pairs_rounds_and_is_withheld_after_a_failure() {
        let side = |rounds: &[Round]| Measured::new("name", "url", Measure::Generated, rounds);
        let ours = [round(60, 1), round(60, 2), round(60, 6)];
        let mut peer = [round(60, 3), round(60, 3), round(60, 12)];
        assert_eq!(side(&ours).per_second, 30.0);
        assert_eq!(ratio(&[side(&ours), side(&peer)]), Some(2.0));
        peer[0].outcomes.push(Err("refused".into()));
        assert_eq!(ratio(&[side(&ours), side(&peer)]), None);
    }
}
