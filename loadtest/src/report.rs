//! What a scenario measured, and whether it passed.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::answers::{Answer, Failure};
use crate::figure_names::{ALL, OF_SERVER, OF_TRAFFIC, SERVER};
use crate::figures::{self, Figures, percentile, span};
use crate::round::{Round, Side};
use crate::scenario::{Measure, Threshold};

const FORMAT_VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Report {
    version: u32,
    scenario: String,
    description: String,
    seed: u32,
    /// The number of streams of all tenants together.
    streams: usize,
    measure: Measure,
    sides: Vec<Measured>,
    /// The median over the rounds of the first side's throughput over the second's.
    ratio: Option<f64>,
    /// The 95% confidence interval of the geometric mean of the per-round ratios. It needs at least two rounds.
    ratio_interval: Option<[f64; 2]>,
    /// The thresholds are judged on the first side only.
    thresholds: Vec<Verdict>,
    pub passed: bool,
}

#[derive(Serialize)]
struct Measured {
    scenario: String,
    url: String,
    tenants: Vec<String>,
    per_second: f64,
    per_second_by_round: Vec<f64>,
    figures: Figures,
    /// The number of failed requests, by tenant and cause.
    errors: BTreeMap<String, usize>,
}

#[derive(Serialize)]
struct Verdict {
    figure: String,
    value: Option<f64>,
    passed: bool,
    text: String,
}

/// Formats a value with at least three significant digits, or with one if it is huge. Whole numbers get no decimals.
pub fn shown(value: f64) -> String {
    match value.abs() {
        size if size.is_nan() || size >= figures::UNBOUNDED => "no value".to_owned(),
        size if size >= 1e15 => format!("{value:.0e}"),
        size if size >= 100.0 || size.fract() == 0.0 => format!("{value:.0}"),
        size => format!("{value:.*}", (2.0 - size.log10().floor()) as usize),
    }
}

impl Verdict {
    /// Judges a threshold, which fails if its figure wasn't measured.
    fn of(Threshold { figure, at_least, at_most, times }: &Threshold, figures: &Figures) -> Self {
        let value = figures.get(figure).copied();
        let unit = times.as_ref().map_or(Some(&1.0), |other| figures.get(other));
        let holds = |(value, unit): (f64, &f64)| {
            at_least.is_none_or(|least| value >= least * unit) && at_most.is_none_or(|most| value <= most * unit)
        };
        let said = |value: Option<f64>| value.map_or("not measured".to_owned(), shown);
        let bounds = [("at least", at_least), ("at most", at_most)]
            .map(|(word, bound)| bound.map(|bound| format!("{word} {bound}")));
        let bounds = bounds.into_iter().flatten().collect::<Vec<_>>().join(" and ");
        let times = times.as_ref().map_or(String::new(), |other| format!(" times {other} ({})", said(unit.copied())));
        let text = format!("{figure} is {}; it must be {bounds}{times}", said(value));
        Self { figure: figure.clone(), value, passed: value.zip(unit).is_some_and(holds), text }
    }
}

impl Measured {
    fn new(side: &Side, rounds: &[Round]) -> Self {
        let scenario = side.scenario;
        let work = |answer: &Answer| match scenario.measure {
            Measure::Generated => answer.generated_tokens,
            Measure::Prompt => answer.computed_prompt_tokens,
            Measure::Requests => 1,
        };
        let rate = |round: &Round| {
            let done: u64 = round.samples.iter().flat_map(|sample| &sample.outcome).map(work).sum();
            done as f64 / span(round.samples.iter()).max(f64::MIN_POSITIVE)
        };
        let mut errors = BTreeMap::new();
        for sample in rounds.iter().flat_map(|round| &round.samples) {
            match &sample.outcome {
                Ok(_) | Err(Failure::Left) => {}
                Err(Failure::Refused) if scenario.allow_refusals => {}
                Err(failure) => {
                    let label = format!("{}: {}", scenario.tenants[sample.tenant].name, failure.label());
                    *errors.entry(label).or_default() += 1;
                }
            }
        }
        Self {
            scenario: side.name.to_owned(),
            url: side.client.shown_url(),
            tenants: scenario.tenants.iter().map(|tenant| tenant.name.clone()).collect(),
            per_second: percentile(rounds.iter().map(rate), 0.5).unwrap_or_default(),
            per_second_by_round: rounds.iter().map(rate).collect(),
            figures: figures::measure(side, rounds),
            errors,
        }
    }
}

impl Report {
    pub fn new(sides: &[Side], seed: u32, rounds: &[Vec<Round>]) -> Self {
        let Side { name, scenario, .. } = sides[0];
        let sides: Vec<_> = sides.iter().zip(rounds).map(|(side, rounds)| Measured::new(side, rounds)).collect();
        let thresholds: Vec<_> =
            scenario.thresholds.iter().map(|threshold| Verdict::of(threshold, &sides[0].figures)).collect();
        let is_clean = sides
            .iter()
            .all(|side| side.errors.is_empty() && side.figures["all.answered"] + side.figures["all.left"] > 0.0);
        // There is no ratio after a failure, because the two sides then did different work.
        let rates = sides
            .get(1)
            .filter(|_| is_clean)
            .map(|second| [&sides[0].per_second_by_round, &second.per_second_by_round]);
        Self {
            version: FORMAT_VERSION,
            scenario: name.to_owned(),
            description: match scenario.sweep[..] {
                [] => scenario.description.clone(),
                _ => format!("{}; {} at once", scenario.description, scenario.streams()),
            },
            streams: scenario.streams(),
            seed,
            measure: scenario.measure,
            ratio: rates.and_then(|[first, second]| ratio(first, second)),
            ratio_interval: rates.and_then(|[first, second]| ratio_interval(first, second)),
            passed: is_clean && thresholds.iter().all(|verdict| verdict.passed),
            sides,
            thresholds,
        }
    }

    pub fn json(&self) -> String {
        serde_json::to_string(self).expect("a report has only string keys")
    }

    pub fn title(&self) -> String {
        format!("{}: {} (seed {})", self.scenario, self.description, self.seed)
    }

    /// Returns the table's cells: a heading, then a row for each figure, with a column for each side's tenants.
    pub fn cells(&self) -> Vec<Vec<String>> {
        let mut columns = Vec::new();
        for side in &self.sides {
            let prefix = match &self.sides[..] {
                [first, second] if first.url == second.url => format!("{} ", side.scenario),
                [_, _] => format!("{} ", side.url),
                _ => String::new(),
            };
            let tenants = side.tenants.iter().map(String::as_str).filter(|_| side.tenants.len() > 1);
            columns.extend(tenants.chain([ALL]).map(|group| (format!("{prefix}{group}"), side, group)));
        }
        let row = |name: &str| {
            let value = |(_, side, group): &(String, &Measured, &str)| {
                let of_server = || side.figures.get(&format!("{SERVER}.{name}")).filter(|_| *group == ALL);
                side.figures
                    .get(&format!("{group}.{name}"))
                    .or_else(of_server)
                    .map_or(String::new(), |&value| shown(value))
            };
            let values: Vec<_> = columns.iter().map(value).collect();
            values.iter().any(|value| !value.is_empty()).then(|| [vec![name.to_owned()], values].concat())
        };
        let heading =
            ["times in seconds".to_owned()].into_iter().chain(columns.iter().map(|(title, ..)| title.clone()));
        [heading.collect()]
            .into_iter()
            .chain(OF_TRAFFIC.split(' ').chain(OF_SERVER.split(' ')).filter_map(row))
            .collect()
    }

    /// Returns a line for each throughput, error and threshold, each with whether it is good news.
    pub fn findings(&self) -> Vec<(bool, String)> {
        let unit = match self.measure {
            Measure::Generated => "generated tokens",
            Measure::Prompt => "prompt tokens",
            Measure::Requests => "requests",
        };
        let mut lines = Vec::new();
        for Measured { scenario, url, per_second, errors, .. } in &self.sides {
            lines.push((true, format!("{} {unit} a second: {scenario} at {url}", shown(*per_second))));
            lines.extend(errors.iter().map(|(error, count)| (false, format!("{count} failed: {error}"))));
        }
        let interval =
            self.ratio_interval.map_or(String::new(), |[low, high]| format!(" (95%: {low:.3} to {high:.3})"));
        lines.extend(self.ratio.map(|ratio| (true, format!("ratio {ratio:.3}{interval}"))));
        lines.extend(self.thresholds.iter().map(|Verdict { passed, text, .. }| {
            (*passed, format!("{}: {text}", if *passed { "ok" } else { "FAILED" }))
        }));
        lines
    }

    pub fn table(&self) -> String {
        let cells = self.cells();
        let width = |column: usize| cells.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        let line = |row: &Vec<String>| {
            let values: String =
                row.iter().enumerate().skip(1).map(|(column, cell)| format!("  {cell:>0$}", width(column))).collect();
            format!("\n  {:1$}{values}", row[0], width(0))
        };
        let findings = self.findings().into_iter().map(|(_, text)| format!("\n  {text}"));
        [self.title()].into_iter().chain(cells.iter().map(line)).chain(findings).collect()
    }
}

fn ratio(first: &[f64], second: &[f64]) -> Option<f64> {
    percentile(first.iter().zip(second).map(|(a, b)| a / b), 0.5)
}

/// Returns the 95% confidence interval of the ratio, from Student's t-distribution on the ratios' logarithms.
fn ratio_interval(first: &[f64], second: &[f64]) -> Option<[f64; 2]> {
    /// The t quantiles for 1 to 10 degrees of freedom. Beyond 10 we use the last, which makes the interval slightly too
    /// wide.
    const QUANTILES: [f64; 10] = [12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228];
    let logs = Vec::from_iter(first.iter().zip(second).map(|(a, b)| (a / b).ln()));
    let quantile = QUANTILES[logs.len().checked_sub(2)?.min(QUANTILES.len() - 1)];
    let count = logs.len() as f64;
    let mean = logs.iter().sum::<f64>() / count;
    let error = (logs.iter().map(|log| (log - mean).powi(2)).sum::<f64>() / (count - 1.0) / count).sqrt();
    Some([-quantile, quantile].map(|reach| (mean + reach * error).exp()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ratio_pairs_rounds() {
        assert_eq!(ratio(&[60.0, 30.0, 10.0], &[20.0, 20.0, 5.0]), Some(2.0));
        // The logarithms are 1, 2 and 3, whose interval is 2 ± 2.484 by any table of Student's t.
        let [low, high] = ratio_interval(&[1.0_f64, 2.0, 3.0].map(f64::exp), &[1.0; 3]).unwrap().map(f64::ln);
        assert!((low + 0.484).abs() < 1e-3 && (high - 4.484).abs() < 1e-3 && ratio_interval(&[2.0], &[1.0]).is_none());
    }

    #[test]
    fn a_figure_without_a_finite_value_is_shown_as_none() {
        assert_eq!([figures::UNBOUNDED, f64::INFINITY, 3e15].map(shown), ["no value", "no value", "3e15"]);
    }

    #[test]
    fn a_threshold_fails_outside_its_bounds_or_without_its_figures() {
        let figures = Figures::from([("a".to_owned(), 5.0), ("b".to_owned(), 2.0)]);
        let passes = |figure: &str, at_least, at_most, times: Option<&str>| {
            Verdict::of(
                &Threshold { figure: figure.to_owned(), at_least, at_most, times: times.map(str::to_owned) },
                &figures,
            )
            .passed
        };
        assert!(passes("a", Some(5.0), Some(5.0), None) && passes("a", None, Some(3.0), Some("b")));
        assert!(!passes("a", Some(3.0), None, Some("b")) && !passes("a", None, Some(3.0), None));
        assert!(!passes("c", None, Some(9.0), None) && !passes("a", None, Some(9.0), Some("c")));
    }
}
