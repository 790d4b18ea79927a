//! The data of the page's bar plots.

use serde::Serialize;

use super::summary::{Flips, Histogram};

/// The KL plot has a bar for each decade, and its first bar holds all values below this power of ten.
const LOWEST_DECADE: i32 = -7;
const DECADES: usize = 9;

#[derive(Serialize)]
pub struct Bar {
    label: String,
    value: String,
    /// The bar's height as a percentage of the plot's.
    percent: f64,
}

fn bars(values: Vec<(String, String, f64)>) -> Vec<Bar> {
    let tallest = values.iter().map(|(.., height)| *height).fold(f64::MIN_POSITIVE, f64::max);
    values
        .into_iter()
        .map(|(label, value, height)| Bar { label, value, percent: (100.0 * height / tallest).round() })
        .collect()
}

/// Returns bars that count the tokens in each decade of KL.
pub fn kl_by_decade(kl: &Histogram) -> Vec<Bar> {
    let mut counts = [0; DECADES];
    for (value, count) in kl.values() {
        counts[((value.log10().floor() - f64::from(LOWEST_DECADE) + 1.0).max(0.0) as usize).min(DECADES - 1)] += count;
    }
    let label = |index: usize| match LOWEST_DECADE + index as i32 - 1 {
        _ if index == 0 => format!("< 1e{LOWEST_DECADE}"),
        0 => "≥ 1".to_owned(),
        power => format!("≥ 1e{power}"),
    };
    bars(counts.iter().enumerate().map(|(index, &count)| (label(index), count.to_string(), count as f64)).collect())
}

/// Returns bars for the share of tokens whose top-1 choice flips, in each band of the reference's margin.
pub fn flip_rates(bands: &[Flips]) -> Vec<Bar> {
    let rate = |band: &Flips| band.flips as f64 / band.tokens.max(1) as f64;
    bars(bands.iter().map(|band| (band.label(), format!("{}/{}", band.flips, band.tokens), rate(band))).collect())
}
