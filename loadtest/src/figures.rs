//! The numbers that a report shows.

use std::collections::BTreeMap;

use crate::answers::{Answer, Failure};
use crate::figure_names::{ALL, SERVER};
use crate::round::{Round, Sample, Side};
use crate::scrape::{CACHE_USAGE, MEMORY, Scrape};

/// Figures by name. One that couldn't be measured is absent.
pub type Figures = BTreeMap<String, f64>;

/// JSON has no infinity, so this stands for a figure without a finite value, such as the time of an unanswered scrape.
pub const UNBOUNDED: f64 = f64::MAX;

/// Returns the percentile at `share`, from 0 to 1, interpolated between the two nearest values.
pub fn percentile(values: impl IntoIterator<Item = f64>, share: f64) -> Option<f64> {
    let mut sorted: Vec<f64> = values.into_iter().collect();
    sorted.sort_by(f64::total_cmp);
    let place = share * sorted.len().checked_sub(1)? as f64;
    let low = sorted[place.floor() as usize];
    let high = sorted[place.ceil() as usize];
    Some(if low == high { low } else { low + (high - low) * place.fract() })
}

/// Returns the seconds from sending the first request to the end of the last one.
pub fn span<'a>(samples: impl Iterator<Item = &'a Sample<'a>>) -> f64 {
    let ends = samples.map(|sample| (sample.sent, sample.ended)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
    ends.map_or(0.0, |(first, last)| last - first)
}

pub fn measure(side: &Side, rounds: &[Round]) -> Figures {
    let names = side.scenario.tenants.iter().enumerate().map(|(index, tenant)| (tenant.name.as_str(), Some(index)));
    let mut figures = Figures::new();
    let mut add = |group: &str, values: Vec<(String, Option<f64>)>| {
        let measured =
            values.into_iter().filter_map(|(name, value)| Some((name, value.filter(|value| !value.is_nan())?)));
        figures.extend(measured.map(|(name, value)| (format!("{group}.{name}"), value.clamp(-UNBOUNDED, UNBOUNDED))));
    };
    for (group, tenant) in names.chain([(ALL, None)]) {
        add(group, of_samples(rounds, tenant));
        let slowdown = |tenant| ratio(token_seconds(rounds, tenant), side.token_seconds_alone[tenant]);
        add(group, named([("slowdown", tenant.and_then(slowdown))]));
        add(group, of_metrics(side, rounds, tenant.and_then(|tenant| side.accounts[tenant].name.as_deref())));
    }
    add(SERVER, of_server(side, rounds));
    figures
}

fn named<const N: usize>(values: [(&str, Option<f64>); N]) -> Vec<(String, Option<f64>)> {
    values.map(|(name, value)| (name.to_owned(), value)).into()
}

fn of_samples(rounds: &[Round], tenant: Option<usize>) -> Vec<(String, Option<f64>)> {
    let is_own = |sample: &&Sample| tenant.is_none_or(|tenant| tenant == sample.tenant);
    let samples: Vec<_> = rounds.iter().flat_map(|round| &round.samples).filter(is_own).collect();
    let answers: Vec<(&Sample, &Answer)> =
        samples.iter().filter_map(|&sample| Some((sample, sample.outcome.as_ref().ok()?))).collect();
    let count = |failure| samples.iter().filter(|sample| sample.outcome.as_ref().err() == Some(&failure)).count();
    let refused = count(Failure::Refused);
    let left = count(Failure::Left);
    let seconds: f64 = rounds.iter().map(|round| span(round.samples.iter().filter(is_own))).sum();
    let peak = |round: &Round| {
        let mut changes: Vec<_> =
            round.samples.iter().filter(is_own).flat_map(|sample| [(sample.sent, 1), (sample.ended, -1)]).collect();
        changes.sort_by(|a, b| a.0.total_cmp(&b.0));
        changes.iter().fold((0, 0), |(now, most), (_, change)| (now + change, most.max(now + change))).1
    };
    let mut figures = named([
        ("answered", Some(answers.len() as f64)),
        ("refused", Some(refused as f64)),
        ("left", Some(left as f64)),
        ("failed", Some((samples.len() - answers.len() - refused - left) as f64)),
        ("peak_in_flight", rounds.iter().map(peak).max().map(f64::from)),
        ("seconds", Some(seconds / rounds.len() as f64)),
        ("requests_per_second", Some(answers.len() as f64 / seconds)),
        (
            "tokens_per_second",
            Some(answers.iter().map(|(_, answer)| answer.generated_tokens).sum::<u64>() as f64 / seconds),
        ),
    ]);
    let arrivals = || answers.iter().map(|(_, answer)| &answer.arrivals);
    let times: [(&str, Vec<f64>); 3] = [
        ("first_token", arrivals().filter_map(|times| times.first().copied()).collect()),
        ("inter_token", arrivals().flat_map(|times| times.windows(2).map(|pair| pair[1] - pair[0])).collect()),
        ("request", answers.iter().map(|(sample, _)| sample.ended - sample.sent).collect()),
    ];
    for (name, times) in times {
        figures.extend(
            [50, 95, 99].map(|at| (format!("{name}_p{at}"), percentile(times.iter().copied(), f64::from(at) / 100.0))),
        );
    }
    figures
}

/// Returns a tenant's seconds per generated token over its answered requests, including time spent queued.
fn token_seconds(rounds: &[Round], tenant: usize) -> Option<f64> {
    let own = rounds.iter().flat_map(|round| &round.samples).filter(|sample| sample.tenant == tenant);
    let answered =
        own.filter_map(|sample| Some((sample.ended - sample.sent, sample.outcome.as_ref().ok()?.generated_tokens)));
    answered.reduce(|a, b| (a.0 + b.0, a.1 + b.1)).map(|(seconds, tokens)| seconds / tokens as f64)
}

/// Returns how much a counter rose during the rounds.
fn increase(rounds: &[Round], read: impl Fn(&Scrape) -> Option<f64>) -> Option<f64> {
    rounds.iter().map(|round| Some(read(round.scrapes.last()?)? - read(&round.scrapes[0])?)).sum()
}

fn ratio(part: Option<f64>, whole: Option<f64>) -> Option<f64> {
    Some(part? / whole?)
}

/// Returns the share of the server's step time that went to drafting. Unlike a ratio between two runs, this share isn't
/// affected by changes in the machine's speed.
fn draft_overhead(rounds: &[Round]) -> Option<f64> {
    let seconds = |labels| increase(rounds, |scrape| scrape.sum("verirow_step_phase_seconds_sum", labels));
    ratio(seconds(&[("phase", "draft")]), seconds(&[]))
}

/// Returns the figures that come from a tenant's metrics, or from those of all tenants if `tenant` is `None`.
fn of_metrics(side: &Side, rounds: &[Round], tenant: Option<&str>) -> Vec<(String, Option<f64>)> {
    let read = |scrape: &Scrape, name: &str, label: Option<(&str, &str)>| {
        let labels: Vec<_> = tenant.map(|tenant| ("tenant", tenant)).into_iter().chain(label).collect();
        scrape.sum(&format!("verirow_tenant_{name}"), &labels)
    };
    let increase = |name, label| increase(rounds, |scrape| read(scrape, name, label));
    // Tokens are counted over the last two thirds of the sending time, when every tenant's queue has filled.
    let per_weight = |round: &Round| {
        let end = side.scenario.seconds.filter(|_| tenant.is_some())?;
        let [from, to] = [end / 3.0, end].map(|time| round.scrapes.iter().rfind(|scrape| scrape.at <= time));
        let tokens = |scrape| read(scrape, "tokens_total", Some(("kind", "generated")));
        Some((tokens(to?)? - tokens(from?)?) / read(to?, "weight", None)?)
    };
    named([
        (
            "acceptance",
            ratio(increase("draft_tokens_total", Some(("outcome", "accepted"))), increase("draft_tokens_total", None)),
        ),
        ("logprob_overhead", ratio(increase("logprob_seconds_sum", None), increase("step_seconds_sum", None))),
        ("tokens_per_weight", rounds.iter().map(per_weight).sum()),
    ])
}

fn of_server(side: &Side, rounds: &[Round]) -> Vec<(String, Option<f64>)> {
    let scrapes: Vec<_> = rounds.iter().flat_map(|round| &round.scrapes).collect();
    let memory_in = |tenth: usize| {
        let part = &scrapes[scrapes.len() * tenth / 10..scrapes.len() * (tenth + 1) / 10];
        percentile(part.iter().filter_map(|scrape| scrape.sum(MEMORY, &[])), 0.5)
    };
    named([
        ("replayed", Some(rounds.iter().map(|round| round.replayed as f64).sum())),
        ("full_step", side.full_step),
        ("draft_overhead", draft_overhead(rounds)),
        ("scrape_max", scrapes.iter().map(|scrape| scrape.took).reduce(f64::max)),
        ("memory_growth", memory_in(9).zip(memory_in(4)).map(|(last, middle)| last / middle)),
        ("cache_usage_at_end", scrapes.last().and_then(|scrape| scrape.sum(CACHE_USAGE, &[]))),
    ])
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::figure_names::check_name;
    use crate::job::Jobs;
    use crate::scenario::Scenario;

    #[test]
    fn draft_overhead_counts_only_what_the_rounds_added() {
        let scrape = |[draft, forward]: [u32; 2]| {
            let line = |phase, seconds| format!("verirow_step_phase_seconds_sum{{phase=\"{phase}\"}} {seconds}\n");
            Scrape::parse(&(line("draft", draft) + &line("forward", forward)), 0.0, 0.0)
        };
        let rounds = [[[50, 10], [51, 14]], [[60, 14], [61, 16]]]
            .map(|readings| Round { scrapes: readings.map(scrape).into(), ..Round::default() });
        assert_eq!([draft_overhead(&rounds), draft_overhead(&[Round::default()])], [Some(0.25), None]);
    }

    #[test]
    fn figures_of_a_small_round_worked_by_hand() {
        let scenario = Scenario::load("mixed").unwrap();
        let job = Jobs::new(&scenario, &scenario.tenants[0], None, 0, 0).next().unwrap();
        let answer =
            |arrivals: &[f64]| Ok(Answer { arrivals: arrivals.to_vec(), generated_tokens: 6, ..Answer::default() });
        let samples = [
            (0, 1.0, 3.0, answer(&[1.0, 1.5, 2.0])),
            (0, 2.0, 5.0, answer(&[2.0, 3.0])),
            (0, 3.5, 4.0, Err(Failure::Refused)),
            (0, 4.2, 4.4, Err(Failure::Wrong(String::new()))),
            (1, 0.0, 9.0, answer(&[9.0])),
        ];
        let samples =
            samples.map(|(tenant, sent, ended, outcome)| Sample { tenant, job: job.clone(), sent, ended, outcome });
        let rounds = [Round { samples: samples.into(), ..Round::default() }];
        let figures: BTreeMap<_, _> = of_samples(&rounds, Some(0)).into_iter().collect();
        assert_eq!([token_seconds(&rounds, 0), token_seconds(&rounds, 2)], [Some(5.0 / 12.0), None]);
        let names = "answered refused failed peak_in_flight seconds tokens_per_second first_token_p50 inter_token_p50 request_p95";
        let found: Vec<_> = names.split(' ').map(|name| figures[name].unwrap()).collect();
        assert_eq!(found, [2.0, 1.0, 1.0, 2.0, 4.0, 3.0, 1.5, 0.5, 2.95]);
        assert!(figures.keys().all(|name| check_name(&format!("all.{name}"), &HashSet::from([ALL])).is_ok()));
    }
}
