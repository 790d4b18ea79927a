//! Chooses the rows of a prompt that the engine pools, and turns a row's values into those of the reply.

use std::ops::Range;

use crate::api::error::ApiError;
use crate::api::judging::ScoredPrompts;
use crate::api::judging::candidates::normalized;
use crate::api::reading::Result;
use crate::engine::{Prompt, PromptScores, ScoreKind, ScoredRows};
use crate::model::{EmbeddingSettings, HeadActivation, HeadSettings};

/// torch divides by at least this length, so that a vector of zeros stays finite.
const LEAST_LENGTH: f64 = 1e-12;

/// What a request reads from each prompt.
#[derive(Clone, Copy)]
pub enum Rows<'a> {
    LastState,
    EveryState,
    /// The head's logits at the token that it pools.
    PooledLogits(&'a HeadSettings),
    EveryLogits,
}

impl Rows<'_> {
    pub fn of_prompts(self, id_prefix: &'static str, prompts: Vec<Prompt>) -> ScoredPrompts {
        let kind = match self {
            Self::LastState | Self::EveryState => ScoreKind::States,
            Self::PooledLogits(_) | Self::EveryLogits => ScoreKind::Head,
        };
        let rows = prompts.iter().map(|prompt| ScoredRows::new(self.positions(prompt.tokens()))).collect();
        // Each prompt counts whole in the usage, as in vLLM. The prompts still share pages through the prefix cache.
        ScoredPrompts { id_prefix, prompts, scores: PromptScores { kind, rows }, shares_prefixes: false }
    }

    pub fn is_per_token(self) -> bool {
        matches!(self, Self::EveryState | Self::EveryLogits)
    }

    fn positions(self, tokens: &[u32]) -> Range<usize> {
        match self {
            Self::LastState => tokens.len() - 1..tokens.len(),
            Self::EveryState | Self::EveryLogits => 0..tokens.len(),
            Self::PooledLogits(head) => {
                let position = head.pooled_position(tokens);
                position..position + 1
            }
        }
    }
}

/// What is done to a row's values. It computes in f64, and rounds once.
#[derive(Clone, Copy)]
pub enum Readout {
    /// The first `width` values of a state.
    State {
        width: usize,
        normalizes: bool,
    },
    Logits(HeadActivation),
}

impl Readout {
    pub fn of_logits(head: &HeadSettings, use_activation: Option<bool>) -> Self {
        Self::Logits(if use_activation == Some(false) { HeadActivation::Identity } else { head.activation })
    }

    /// `embedding` is `None` for a model that is not an embedding model. Its states are not normalized by default.
    pub fn of_states(
        embedding: Option<&EmbeddingSettings>,
        hidden_size: usize,
        dimensions: Option<usize>,
        use_activation: Option<bool>,
    ) -> Result<Self> {
        if let Some(dimensions) = dimensions {
            check_dimensions(embedding, hidden_size, dimensions)?;
        }
        let normalizes = use_activation.unwrap_or(embedding.is_some_and(|embedding| embedding.normalizes));
        Ok(Self::State { width: dimensions.unwrap_or(hidden_size), normalizes })
    }

    pub fn apply(self, values: &[f32]) -> Vec<f32> {
        match self {
            Self::State { width, normalizes: false } => values[..width].to_vec(),
            Self::State { width, normalizes: true } => {
                let kept = &values[..width];
                let divisor = length(kept);
                kept.iter().map(|&value| (f64::from(value) / divisor) as f32).collect()
            }
            Self::Logits(HeadActivation::Identity) => values.to_vec(),
            Self::Logits(HeadActivation::Sigmoid) => {
                values.iter().map(|&logit| (1.0 / (1.0 + libm::exp(-f64::from(logit)))) as f32).collect()
            }
            Self::Logits(HeadActivation::Softmax) => {
                let logits = Vec::from_iter(values.iter().copied().map(f64::from));
                normalized(&logits).into_iter().map(|probability| probability as f32).collect()
            }
        }
    }
}

fn check_dimensions(embedding: Option<&EmbeddingSettings>, hidden_size: usize, dimensions: usize) -> Result<()> {
    let listed = embedding.map(|embedding| embedding.matryoshka_dimensions.as_slice()).unwrap_or_default();
    let problem = if dimensions == hidden_size {
        return Ok(());
    } else if !embedding.is_some_and(|embedding| embedding.is_matryoshka) {
        format!("must be {hidden_size}, because the model's config doesn't set `is_matryoshka`")
    } else if dimensions > hidden_size {
        format!("must be at most {hidden_size}")
    } else if !listed.is_empty() && !listed.contains(&dimensions) {
        format!("must be one of the model's `matryoshka_dimensions`, {listed:?}")
    } else {
        return Ok(());
    };
    Err(ApiError::invalid("dimensions", format!("{problem}; got {dimensions}")))
}

pub fn cosine(first: &[f32], second: &[f32]) -> f32 {
    (dot(first, second) / (length(first) * length(second))) as f32
}

fn length(values: &[f32]) -> f64 {
    dot(values, values).sqrt().max(LEAST_LENGTH)
}

fn dot(first: &[f32], second: &[f32]) -> f64 {
    first.iter().zip(second).map(|(&first, &second)| f64::from(first) * f64::from(second)).sum()
}
