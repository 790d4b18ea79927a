//! Names the weights that are served, and the tokens that each version of them decided.

use std::ops::Range;
use std::sync::Arc;

use super::adapter::Adapter;

#[derive(Debug, PartialEq)]
pub struct WeightVersion {
    /// Counts the versions before this one.
    pub number: u64,
    /// What the trainer calls it. A new label makes a new version, which may have the same weights.
    pub label: String,
    /// Identifies all that the bits of a reply without an adapter depend on.
    pub fingerprint: String,
}

impl WeightVersion {
    pub fn first(fingerprint: String) -> Self {
        Self { number: 0, label: "default".to_owned(), fingerprint }
    }

    pub fn label_with(&self, adapter: Option<&Arc<Adapter>>) -> String {
        match adapter.and_then(|adapter| adapter.label.as_ref()) {
            Some(of_adapter) => format!("{}+{of_adapter}", self.label),
            None => self.label.clone(),
        }
    }

    pub fn fingerprint_with(&self, adapter: Option<&Arc<Adapter>>) -> String {
        let suffix = adapter.map(|adapter| format!("-lora-{:016x}", adapter.digest as u64));
        self.fingerprint.clone() + &suffix.unwrap_or_default()
    }
}

/// A reply's tokens, by the version that decided them. A reply without tokens has one empty span.
#[derive(Debug, Default)]
pub struct VersionSpans(pub Vec<(Arc<WeightVersion>, Range<usize>)>);

impl VersionSpans {
    pub fn push(&mut self, version: &Arc<WeightVersion>, tokens: usize) {
        match self.0.last_mut() {
            Some((last, span)) if last.number == version.number || tokens == 0 => span.end += tokens,
            last => {
                let start = last.map_or(0, |(_, span)| span.end);
                self.0.push((Arc::clone(version), start..start + tokens));
            }
        }
    }

    /// Returns true if other weights than those of `version` decided any of the tokens.
    pub fn has_other_than(&self, version: &WeightVersion) -> bool {
        self.0.iter().any(|(own, _)| own.fingerprint != version.fingerprint)
    }
}
