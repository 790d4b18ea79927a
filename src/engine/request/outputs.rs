//! Which outputs a request wants. Each kind is made in one place of the step: tokens by the back end's sampler, prompt
//! logprobs in `step/prompt_scoring.rs`, and pooled values in `step/pooling.rs`.

use std::ops::Range;

use crate::sampling::LogprobSpec;

#[derive(Default)]
pub struct Outputs {
    /// Without this, each choice ends when its prompt has been computed.
    pub tokens: Option<SampledTokens>,
    pub prompt_scores: Option<PromptScores>,
    /// If true, each prompt position in a step gets a row of logits, which the caller can read after that step. With
    /// LongRoPE, all rows have the factors of the whole prompt.
    pub has_prompt_logits: bool,
}

pub struct SampledTokens {
    /// The most tokens for each choice. With [`Self::REST_OF_CONTEXT`], only the context limits them.
    pub max_tokens: usize,
    pub logprobs: Option<LogprobSpec>,
}

impl SampledTokens {
    pub const REST_OF_CONTEXT: usize = i64::MAX as usize;
}

/// What is computed from the final hidden states of prompt positions.
pub struct PromptScores {
    pub kind: ScoreKind,
    /// Each prompt has an entry.
    pub rows: Vec<ScoredRows>,
}

pub enum ScoreKind {
    /// A row gives the logprobs of its [`ScoredRows::token_ids`]. With a spec, it also gives a record for the next
    /// prompt token, so the last position can't be scored. Logprobs are always raw, since no prompt token is sampled.
    Logprobs(Option<LogprobSpec>),
    /// A row gives its final hidden state.
    States,
    /// A row gives the logits of the classifier's head, which is the adapter's if it has one.
    Head,
}

/// The positions of one prompt that are scored. The row at a position predicts the token after it.
#[derive(Default)]
pub struct ScoredRows {
    pub positions: Range<usize>,
    /// For each of `positions`, the tokens whose logprobs are wanted there. The list is empty if no row has any.
    pub token_ids: Vec<Vec<u32>>,
}

impl ScoredRows {
    /// This stands for no token in [`Self::token_ids`], and gets a logprob of minus infinity.
    pub const PADDING: u32 = u32::MAX;

    pub fn new(positions: Range<usize>) -> Self {
        Self { positions, token_ids: Vec::new() }
    }

    pub fn token_ids_at(&self, position: usize) -> &[u32] {
        self.token_ids.get(position - self.positions.start).map_or(&[], Vec::as_slice)
    }

    pub fn token_id_count(&self) -> usize {
        self.token_ids.iter().map(Vec::len).sum()
    }
}

impl Outputs {
    pub fn max_tokens(&self) -> usize {
        self.tokens.as_ref().map_or(0, |tokens| tokens.max_tokens)
    }

    /// Returns which logprobs each sampled token gets.
    pub fn logprobs(&self) -> Option<&LogprobSpec> {
        self.tokens.as_ref()?.logprobs.as_ref()
    }

    /// Returns which logprobs each scored prompt token gets.
    pub fn prompt_logprobs(&self) -> Option<&LogprobSpec> {
        match &self.prompt_scores.as_ref()?.kind {
            ScoreKind::Logprobs(spec) => spec.as_ref(),
            _ => None,
        }
    }

    /// Returns true if the scored rows go through the LM head.
    pub fn projects_prompt_rows(&self) -> bool {
        matches!(self.prompt_scores, Some(PromptScores { kind: ScoreKind::Logprobs(_), .. }))
    }
}
