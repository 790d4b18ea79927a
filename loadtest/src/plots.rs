//! Turns what happened during a round into coordinates for the page's plots.

use serde::Serialize;

use crate::report::shown;
use crate::round::{Round, Sample, Side};
use crate::scrape::{CACHE_USAGE, MEMORY, RUNNING, Scrape, WAITING};

/// The size of the drawing area, which must match `report.html`.
const WIDTH: f64 = 400.0;
const HEIGHT: f64 = 150.0;
const MAX_POINTS: usize = 2000;
/// The time is divided into this many windows, and rates are averaged within each.
const WINDOWS: f64 = 30.0;

type Points = Vec<(f64, f64)>;

#[derive(Serialize)]
pub struct Plot {
    title: &'static str,
    is_scatter: bool,
    /// Labels at the start, middle and end of each axis.
    x_ticks: [String; 3],
    y_ticks: [String; 3],
    /// Each series has a name and an SVG path.
    series: Vec<(String, String)>,
}

/// Rounds up to 1, 2, 4, 6 or 8 times a power of ten.
fn round_up(value: f64) -> f64 {
    let power = 10_f64.powf(value.log10().floor());
    [1.0, 2.0, 4.0, 6.0, 8.0, 10.0]
        .map(|step| step * power)
        .into_iter()
        .find(|&top| top >= value && top > 0.0)
        .unwrap_or(1.0)
}

impl Plot {
    fn new(title: &'static str, is_scatter: bool, seconds: f64, mut series: Vec<(String, Points)>) -> Option<Self> {
        series.retain(|(_, points)| !points.is_empty());
        let top = round_up(series.iter().flat_map(|(_, points)| points).map(|point| point.1).reduce(f64::max)?);
        let path = |points: &Points| {
            let thinned = points.iter().step_by(points.len().div_ceil(MAX_POINTS)).enumerate();
            let step = |(index, (x, y)): (usize, &(f64, f64))| {
                let (verb, dot) = if is_scatter || index == 0 { ('M', "h0") } else { ('L', "") };
                format!("{verb}{:.1} {:.1}{dot}", x / seconds * WIDTH, (1.0 - y / top) * HEIGHT)
            };
            thinned.map(step).collect()
        };
        let ticks = |end: f64| [0.0, 0.5, 1.0].map(|share| shown(share * end));
        let series = series.iter().map(|(name, points)| (name.clone(), path(points))).collect();
        Some(Self { title, is_scatter, x_ticks: ticks(seconds), y_ticks: ticks(top), series })
    }
}

/// Returns the plots of one round.
pub fn plots(side: &Side, Round { samples, scrapes, .. }: &Round) -> Vec<Plot> {
    let ends = samples.iter().map(|sample| sample.ended).chain(scrapes.iter().map(|scrape| scrape.at));
    let seconds = ends.fold(0.001, f64::max);
    let by_tenant = |points: &dyn Fn(&mut dyn Iterator<Item = &Sample>) -> Points| {
        let named = side.scenario.tenants.iter().enumerate();
        named
            .map(|(index, tenant)| {
                (tenant.name.clone(), points(&mut samples.iter().filter(|sample| sample.tenant == index)))
            })
            .collect()
    };
    let throughput = by_tenant(&|samples| {
        let mut windows: Points =
            (0..WINDOWS as u32).map(|index| ((f64::from(index) + 0.5) * seconds / WINDOWS, 0.0)).collect();
        for (sample, answer) in samples.filter_map(|sample| Some((sample, sample.outcome.as_ref().ok()?))) {
            for arrival in &answer.arrivals {
                let window = ((sample.sent + arrival) / seconds * WINDOWS).min(WINDOWS - 1.0) as usize;
                windows[window].1 += answer.generated_tokens as f64 / answer.arrivals.len() as f64 * WINDOWS / seconds;
            }
        }
        windows
    });
    let first_token = by_tenant(&|samples| {
        samples.filter_map(|sample| Some((sample.sent, *sample.outcome.as_ref().ok()?.arrivals.first()?))).collect()
    });
    let scraped = |name: &str, value: &dyn Fn(&Scrape) -> Option<f64>| {
        (name.to_owned(), scrapes.iter().filter_map(|scrape| Some((scrape.at, value(scrape)?))).collect())
    };
    let gauge = |name, metric, scale: f64| scraped(name, &|scrape| Some(scrape.sum(metric, &[])? * scale));
    let plots = [
        ("Generated tokens a second, of answered requests", false, throughput),
        ("Seconds to the first token, by time of sending", true, first_token),
        ("Sequences on the server", false, vec![gauge("running", RUNNING, 1.0), gauge("waiting", WAITING, 1.0)]),
        ("KV pages in use, %", false, vec![gauge("server", CACHE_USAGE, 100.0)]),
        ("Resident memory, MB", false, vec![gauge("server", MEMORY, 1e-6)]),
        (
            "Milliseconds to read /metrics",
            true,
            vec![scraped("server", &|scrape| Some(scrape.took * 1e3).filter(|took| took.is_finite()))],
        ),
    ];
    plots.into_iter().filter_map(|(title, is_scatter, series)| Plot::new(title, is_scatter, seconds, series)).collect()
}
