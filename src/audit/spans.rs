//! Reads which version of the weights a reply claims for each span of its tokens.

use std::collections::BTreeSet;

use serde::Deserialize;
use serde_json::Value;

use super::difference::is_empty;
use super::record::Record;
use super::verdict::{Verdict, unknown};
use crate::engine::WeightVersion;

pub struct Span {
    pub fingerprint: String,
    pub start: usize,
    /// It is `None` for a choice that lists no spans, since one version generated all of it.
    pub end: Option<usize>,
}

#[derive(Deserialize)]
struct WireSpan {
    start: usize,
    end: usize,
}

/// Returns the fingerprints whose weights are needed to check the record.
pub fn needed_fingerprints(record: &Record) -> Result<BTreeSet<String>, Verdict> {
    if !record.is_mixed() {
        return Ok(BTreeSet::from([record.fingerprint()?.to_owned()]));
    }
    Ok(read_spans(record)?.into_iter().flatten().map(|span| span.fingerprint).collect())
}

/// Yields the labels of the reply's weights, without what the server appends for a reused folder or for an adapter.
pub fn weight_labels(record: &Record) -> impl Iterator<Item = &str> {
    let spans = record.choices().iter().filter_map(|choice| choice["weight_versions"].as_array()).flatten();
    spans.filter_map(|span| span["version"].as_str()?.split(['@', '+']).next())
}

/// Returns each choice's spans. A choice has at least one, and they cover its tokens in order.
pub fn read_spans(record: &Record) -> Result<Vec<Vec<Span>>, Verdict> {
    let latest = record.fingerprint()?;
    let mut choices = Vec::new();
    for (index, choice) in record.choices().iter().enumerate() {
        let at_finish = choice["index"].as_u64().and_then(|index| record.chunk_fingerprints.at_finish.get(&index));
        choices.push(spans_of_choice(index, choice, at_finish.map_or(latest, String::as_str))?);
    }
    let spans = || choices.iter().flatten();
    let is_listed = |fingerprint: &str| spans().any(|span| span.fingerprint == fingerprint);
    if let Some(unlisted) = record.chunk_fingerprints.all.iter().find(|fingerprint| !is_listed(fingerprint.as_str())) {
        return unknown(format!(
            "a chunk has the fingerprint {unlisted}, and no choice says which tokens it generated"
        ));
    }
    if !choices.iter().filter_map(|spans| spans.last()).any(|span| span.fingerprint == latest) {
        return Err(Verdict::Fails(format!("its fingerprint is {latest}, but no choice ends with those weights")));
    }
    let adapter = WeightVersion::split_fingerprint(latest).1;
    if let Some(span) = spans().find(|span| WeightVersion::split_fingerprint(&span.fingerprint).1 != adapter) {
        let other = &span.fingerprint;
        return Err(Verdict::Fails(format!("a request keeps its adapter, but it has both {other} and {latest}")));
    }
    Ok(choices)
}

/// `at_finish` is the fingerprint that the reply had when the choice ended.
fn spans_of_choice(index: usize, choice: &Value, at_finish: &str) -> Result<Vec<Span>, Verdict> {
    let listed = &choice["system_fingerprints"];
    if listed.is_null() {
        return Ok(vec![Span { fingerprint: at_finish.to_owned(), start: 0, end: None }]);
    }
    let fingerprints = Vec::<String>::deserialize(listed).unwrap_or_default();
    let ranges = Vec::<WireSpan>::deserialize(&choice["weight_versions"]).unwrap_or_default();
    if ranges.is_empty() || ranges.len() != fingerprints.len() {
        return unknown(format!("choice {index} doesn't have one of `weight_versions` for each of {listed}"));
    }
    check_order(index, &ranges)?;
    let span_of =
        |(range, fingerprint): (WireSpan, String)| Span { fingerprint, start: range.start, end: Some(range.end) };
    Ok(ranges.into_iter().zip(fingerprints).map(span_of).collect())
}

/// Checks that the choice's `weight_versions`, if it has any, cover exactly its `tokens`.
pub fn check_coverage(index: usize, choice: &Value, tokens: usize) -> Result<(), Verdict> {
    let listed = &choice["weight_versions"];
    if is_empty(listed) {
        return Ok(());
    }
    let ranges = Vec::<WireSpan>::deserialize(listed).unwrap_or_default();
    let Some(&WireSpan { end, .. }) = ranges.last() else {
        return Err(Verdict::Fails(format!("choice {index}: each of its `weight_versions` needs a start and an end")));
    };
    check_order(index, &ranges)?;
    if end != tokens {
        return Err(Verdict::Fails(format!(
            "choice {index} has {tokens} tokens, and its `weight_versions` have {end}"
        )));
    }
    Ok(())
}

/// Checks that the first span begins at token 0, and that each other begins where the one before it ends.
fn check_order(index: usize, ranges: &[WireSpan]) -> Result<(), Verdict> {
    // A choice without tokens has one empty span, and no other span is empty.
    let least_tokens = usize::from(ranges.len() > 1);
    let mut covered = 0;
    for &WireSpan { start, end } in ranges {
        if start != covered || end < start.saturating_add(least_tokens) {
            return Err(Verdict::Fails(format!(
                "choice {index}: its `weight_versions` don't cover its tokens in order"
            )));
        }
        covered = end;
    }
    Ok(())
}
