//! Identifies the versions of the served weights, and records which version each token was sampled from.

use std::ops::Range;
use std::sync::Arc;

use super::adapter::Adapter;
use super::request::ValidRequest;

const ADAPTER_SEPARATOR: &str = "-lora-";

#[derive(Debug, PartialEq)]
pub struct WeightVersion {
    /// Counts the versions before this one.
    pub number: u64,
    /// The trainer's name for the version. A new label makes a new version, even if the weights are the same.
    pub label: String,
    /// Identifies everything that the bits of a reply depend on, apart from its adapter.
    pub fingerprint: String,
    /// The fingerprint of a reply to a prompt with images, which also identifies the vision tower and its settings.
    pub image_fingerprint: Option<String>,
}

impl WeightVersion {
    pub fn first(fingerprint: String, image_fingerprint: Option<String>) -> Self {
        Self { number: 0, label: "default".to_owned(), fingerprint, image_fingerprint }
    }

    pub fn label_with(&self, adapter: Option<&Arc<Adapter>>) -> String {
        match adapter.and_then(|adapter| adapter.label.as_ref()) {
            Some(of_adapter) => format!("{}+{of_adapter}", self.label),
            None => self.label.clone(),
        }
    }

    /// Returns the fingerprint of a reply to a prompt without images.
    pub fn fingerprint_with(&self, adapter: Option<&Arc<Adapter>>) -> String {
        with_adapter(&self.fingerprint, adapter)
    }

    pub fn fingerprint_for(&self, request: &ValidRequest) -> String {
        with_adapter(self.of_weights_for(request), request.applied_adapter())
    }

    fn of_weights_for(&self, request: &ValidRequest) -> &str {
        self.image_fingerprint.as_ref().filter(|_| request.has_images()).unwrap_or(&self.fingerprint)
    }

    /// Returns true if the two versions give the request the same bits.
    pub fn agrees_with(&self, other: &Self, request: &ValidRequest) -> bool {
        self.of_weights_for(request) == other.of_weights_for(request)
    }

    /// Yields each fingerprint that a reply can have with this version and `adapter`.
    pub fn fingerprints_with(&self, adapter: Option<&Arc<Adapter>>) -> impl Iterator<Item = String> {
        [&self.fingerprint].into_iter().chain(&self.image_fingerprint).map(move |own| with_adapter(own, adapter))
    }

    /// Splits a reply's fingerprint into that of its weights, and its adapter's hash if it has one.
    pub fn split_fingerprint(fingerprint: &str) -> (&str, Option<&str>) {
        match fingerprint.split_once(ADAPTER_SEPARATOR) {
            Some((weights, adapter)) => (weights, Some(adapter)),
            None => (fingerprint, None),
        }
    }
}

fn with_adapter(fingerprint: &str, adapter: Option<&Arc<Adapter>>) -> String {
    let suffix = adapter.map(|adapter| format!("{ADAPTER_SEPARATOR}{:016x}", adapter.digest as u64));
    fingerprint.to_owned() + &suffix.unwrap_or_default()
}

/// The ranges of a reply's tokens, each with the version that it was sampled from. A reply without tokens has one empty
/// span.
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

    /// Returns true if any token was sampled from weights other than those of `version`.
    pub fn has_other_than(&self, version: &WeightVersion, request: &ValidRequest) -> bool {
        self.0.iter().any(|(own, _)| !own.agrees_with(version, request))
    }
}
