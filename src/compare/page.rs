//! Renders `report.html`, a self-contained page without scripts.

use minijinja::Environment;
use minijinja::value::Serde;
use serde_json::{Value, json};

use super::passages::{Passage, Passages, ShownToken};
use super::plots;
use super::summary::{Histogram, Summary, figure};
use crate::text::TokenBytes;

/// A token is shaded one step darker for each of these thresholds that its KL divergence reaches.
const SHADES: [f64; 5] = [0.0001, 0.001, 0.01, 0.1, 1.0];

pub fn render(
    summary: &Summary,
    kl: &Histogram,
    passages: &Passages,
    tokens: &TokenBytes,
) -> Result<String, minijinja::Error> {
    let context = json!({
        "facts": summary.facts(),
        "bound_from": summary.setup.kl_top_k,
        "plots": [
            ["Tokens by KL, in nats", plots::kl_by_decade(kl)],
            ["Top-1 flips, by the reference's margin in nats", plots::flip_rates(&summary.flips_by_margin)],
        ],
        "shades": SHADES,
        "some_dropped": passages.some_dropped,
        "passages": passages.kept.iter().map(|shown| passage(shown, tokens)).collect::<Vec<_>>(),
    });
    // The name's extension turns HTML escaping on.
    Environment::new().render_named_str("report.html", include_str!("report.html"), Serde(&context))
}

fn passage(passage: &Passage, tokens: &TokenBytes) -> Value {
    // Tokens that share a character become one span, with the largest of their divergences.
    let spans = passage.tokens.split_inclusive(|token| !token.text.is_empty()).map(|run| {
        let text = run.last().map_or("", |ShownToken { text, .. }| text);
        let Some(worst) = run.iter().filter_map(|token| token.divergence).max_by(|a, b| a.kl.total_cmp(&b.kl)) else {
            return json!({"text": text, "shade": 0, "flipped": false, "tip": "Not scored: the first token"});
        };
        let [best, other] = worst.best_ids.map(|id| tokens.label(id));
        let [kl, from, to, margin] = [worst.kl, worst.logprobs[0], worst.logprobs[1], worst.margin].map(figure);
        json!({
            "text": text,
            "shade": SHADES.partition_point(|&from| from <= worst.kl),
            "flipped": worst.best_ids[0] != worst.best_ids[1],
            "tip": format!("KL {kl}\nlogprob {from} → {to}\ntop-1 {best:?} → {other:?}\nmargin {margin}"),
        })
    });
    let line = passage.line;
    let first = passage.first_position;
    let mean = figure(passage.mean_kl());
    json!({"heading": format!("Line {line}, from token {first}: mean KL {mean}"), "spans": spans.collect::<Vec<_>>()})
}
