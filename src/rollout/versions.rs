//! Reads which version of the weights generated each of a choice's tokens.

use std::ops::Range;

use serde::Deserialize;
use serde_json::Value;

use super::{DecodeError, Problem};

/// A range of consecutive tokens that one version of the weights generated.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct VersionSpan {
    /// The version's label.
    pub version: String,
    /// The tokens' indices in `token_ids`.
    pub tokens: Range<usize>,
}

#[derive(Deserialize)]
struct WireSpan {
    version: String,
    start: usize,
    end: usize,
}

/// Returns the spans of a whole choice, which must cover its `token_ids` in order.
pub fn weight_versions(choice: &Value) -> Result<Vec<VersionSpan>, DecodeError> {
    let spans = Option::<Vec<WireSpan>>::deserialize(&choice["weight_versions"])
        .map_err(|error| DecodeError::new(Problem::Malformed, format!("weight_versions: {error}")))?
        .ok_or_else(|| DecodeError::new(Problem::Missing, "the choice has no weight_versions"))?;
    let covered = spans.iter().try_fold(0, |end, span| (span.start == end && span.end >= end).then_some(span.end));
    if covered.is_none() || covered != choice["token_ids"].as_array().map(Vec::len) {
        return Err(DecodeError::new(Problem::Rows, "weight_versions must cover token_ids in order"));
    }
    Ok(spans.into_iter().map(|span| VersionSpan { version: span.version, tokens: span.start..span.end }).collect())
}
