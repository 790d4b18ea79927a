//! The settings that say what a model can be asked for, and how its pooled values become a reply.

use std::sync::Arc;

use serde_json::{Value, json};

/// What a model can compute, with or without an adapter. Every model can also give its final hidden states.
#[derive(Clone, Debug, PartialEq)]
pub struct Tasks {
    /// If this is false, the model has no LM head, so it gives neither tokens nor logprobs.
    pub generates: bool,
    pub head: Option<Arc<HeadSettings>>,
    pub embedding: Option<Arc<EmbeddingSettings>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HeadActivation {
    Identity,
    Sigmoid,
    Softmax,
}

#[derive(Debug, PartialEq)]
pub struct HeadSettings {
    /// The name of each of the head's outputs. There is at least one.
    pub labels: Vec<String>,
    pub activation: HeadActivation,
    pub pad_id: Option<u32>,
    /// A token classifier has a value for each token, and none for the whole prompt.
    pub is_per_token: bool,
    /// If true, a query and a document are tokenized as a pair. Otherwise they are tokenized as one text.
    pub uses_sep_token: bool,
}

impl HeadSettings {
    /// Returns the position that transformers pools in a prompt that isn't empty. That is the last token which isn't
    /// the pad token, or the first token if they all are.
    pub fn pooled_position(&self, tokens: &[u32]) -> usize {
        tokens.iter().rposition(|&id| Some(id) != self.pad_id).unwrap_or(0)
    }

    /// Users store fingerprints, so this text must never change.
    pub(super) fn identity(&self) -> Value {
        let activation = match self.activation {
            HeadActivation::Identity => "identity",
            HeadActivation::Sigmoid => "sigmoid",
            HeadActivation::Softmax => "softmax",
        };
        json!([self.labels, activation, self.pad_id, self.is_per_token, self.uses_sep_token])
    }
}

/// An embedding is the last token's final hidden state.
#[derive(Debug, PartialEq)]
pub struct EmbeddingSettings {
    /// If true, an embedding has length one unless the request says otherwise.
    pub normalizes: bool,
    /// A Matryoshka model was trained so that the start of an embedding is an embedding too.
    pub is_matryoshka: bool,
    /// The only widths to which an embedding may be cut. If the list is empty, a Matryoshka model allows any.
    pub matryoshka_dimensions: Vec<usize>,
}

impl EmbeddingSettings {
    /// Users store fingerprints, so this text must never change. The Matryoshka settings are left out, because they
    /// only decide which requests are refused.
    pub fn identity(&self) -> &'static str {
        if self.normalizes { "last token, normalized" } else { "last token" }
    }
}
