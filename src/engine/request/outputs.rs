//! Which outputs a request wants. Each kind is made in one place of the step: tokens by the back end's sampler, and
//! prompt logprobs in `step/prompt_scoring.rs`.

use std::sync::Arc;

use crate::sampling::LogprobSpec;

#[derive(Default)]
pub struct Outputs {
    /// Without this, each choice ends when its prompt has been computed.
    pub tokens: Option<SampledTokens>,
    pub prompt_scores: Option<PromptScores>,
}

pub struct SampledTokens {
    /// The most tokens for each choice. With [`Self::REST_OF_CONTEXT`], only the context limits them.
    pub max_tokens: usize,
    pub logprobs: Option<LogprobSpec>,
}

impl SampledTokens {
    pub const REST_OF_CONTEXT: usize = i64::MAX as usize;
}

pub enum PromptScores {
    /// The reply has logprobs for each prompt token but the first. They are always raw, since no prompt token is sampled.
    Logprobs(Arc<LogprobSpec>),
    /// Each prompt position in a step gets a row of logits, which the caller can read after that step. With LongRoPE,
    /// all rows have the factors of the whole prompt.
    Logits,
}

impl Outputs {
    pub fn max_tokens(&self) -> usize {
        self.tokens.as_ref().map_or(0, |tokens| tokens.max_tokens)
    }

    /// Returns which logprobs each sampled token gets.
    pub fn logprobs(&self) -> Option<&LogprobSpec> {
        self.tokens.as_ref()?.logprobs.as_ref()
    }

    pub fn prompt_logprobs(&self) -> Option<&LogprobSpec> {
        match &self.prompt_scores {
            Some(PromptScores::Logprobs(spec)) => Some(spec),
            Some(PromptScores::Logits) | None => None,
        }
    }

    pub fn has_prompt_logits(&self) -> bool {
        matches!(self.prompt_scores, Some(PromptScores::Logits))
    }
}
