//! Bounds the time that `patternProperties` take to compile.
//!
//! llguidance proves each pair of an object's patterns disjoint, and each proof copies them all, so the time is cubic.
//! It can't be interrupted, so a schema that would take long is refused beforehand.

use std::collections::HashSet;

use serde_json::Value;

use super::subschemas::Node;

/// This limit applies to the whole schema, because `allOf` and `$ref` can merge any of its patterns into one object.
const MAX_PATTERNS: usize = 64;
const MAX_PATTERN_BYTES: usize = 8192;
const MAX_PAIRS: usize = 8192;

#[derive(Default)]
pub struct PatternBudget {
    patterns: HashSet<String>,
    pairs: usize,
}

impl PatternBudget {
    pub fn spend(&mut self, node: &Node) -> Result<(), String> {
        let Some(patterns) = node.get("patternProperties").and_then(Value::as_object) else { return Ok(()) };
        self.patterns.extend(patterns.keys().cloned());
        self.pairs += patterns.len() * patterns.len().saturating_sub(1) / 2;
        let limit = if self.patterns.len() > MAX_PATTERNS {
            format!("{MAX_PATTERNS} different patterns")
        } else if self.patterns.iter().map(String::len).sum::<usize>() > MAX_PATTERN_BYTES {
            format!("{MAX_PATTERN_BYTES} bytes of patterns")
        } else if self.pairs > MAX_PAIRS {
            format!("{MAX_PAIRS} pairs of patterns in the same object")
        } else {
            return Ok(());
        };
        Err(format!("`patternProperties` pass the limit of {limit} in all"))
    }
}
