//! What is known of a loaded model outside the thread that runs it.

use std::sync::Arc;

use super::cache::Capacity;
use crate::model::{GenerationDefaults, Precision};
use crate::text::{ChatTemplate, Tokenizer};

pub struct ModelInfo {
    /// The Hub id or path that the model was loaded from.
    pub source: String,
    pub tokenizer: Arc<Tokenizer>,
    pub template: Option<ChatTemplate>,
    pub defaults: GenerationDefaults,
    pub capacity: Capacity,
    /// The back end's memory that the cache takes when it is full.
    pub cache_bytes: usize,
    /// The host memory of the scores that a full cache remembers.
    pub score_bytes: usize,
    pub precision: Precision,
    /// At this position a row costs twice as much as the first.
    pub doubling_position: usize,
    /// The fingerprint identifies everything that the bits of a reply depend on.
    pub fingerprint: String,
}
