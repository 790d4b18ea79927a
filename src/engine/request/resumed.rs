//! Checks the tokens that a choice resumes after, by taking them through the same state as tokens that are sampled.

use std::sync::Arc;

use super::ValidRequest;
use crate::engine::output::{Finish, NextToken, OutputTracker, Progress};
use crate::engine::version::WeightVersion;
use crate::sampling::RowSampler;
use crate::text::TokenBytes;

/// Why a request can't have generated the tokens that a choice resumes after.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum InvalidResume {
    #[error("has {tokens} tokens, and the reply may have at most {max_tokens}")]
    TooLong { tokens: usize, max_tokens: usize },
    #[error("has the token {id} at position {position}, which the request's grammar forbids")]
    Forbidden { id: u32, position: usize },
    #[error("goes on after position {position}, where the reply ends")]
    AfterEnd { position: usize },
    #[error("can't be followed by the request's grammar: {0}")]
    Grammar(String),
}

/// The state that decides and places a choice's next token.
pub struct ChoiceState {
    pub sampler: RowSampler,
    pub output: OutputTracker,
    /// How the reply ends, if its last token is among the resumed ones.
    pub finish: Option<Finish>,
}

impl ChoiceState {
    fn new(request: &ValidRequest, choice: usize, tokens: &TokenBytes) -> Self {
        let prompt = request.prompt_of(choice);
        let thinking =
            || request.thinking_of(choice, tokens).with_header_in_answer(request.output_rules.calls.is_some());
        let constraint = request.grammar.as_ref().map(|grammar| grammar.start(thinking()));
        let thinking_budget = request.thinking_budget.as_ref().map(|budget| budget.after(prompt));
        let within_prompt = choice % request.choices_per_prompt;
        let sampler =
            RowSampler::with_seed(request.seed_of(choice), Arc::clone(&request.sampling), within_prompt, prompt);
        Self {
            sampler: sampler.with_constraint(constraint).with_thinking_budget(thinking_budget),
            output: OutputTracker::new(request, choice, tokens),
            finish: None,
        }
    }

    /// Returns the state after the choice's resumed tokens.
    pub fn resumed(request: &ValidRequest, choice: usize, tokens: &TokenBytes, version: &Arc<WeightVersion>) -> Self {
        let mut state = Self::new(request, choice, tokens);
        for &id in request.resumed_tokens_of(choice).iter() {
            state.accept(request, tokens, id, version);
        }
        state
    }

    fn accept(&mut self, request: &ValidRequest, tokens: &TokenBytes, id: u32, version: &Arc<WeightVersion>) {
        let mut unreported = Progress::new(version);
        let may_stop = self.sampler.accept_token(id);
        self.output.push(request, tokens, NextToken::resumed(id, may_stop), &mut unreported);
        self.finish = unreported.finish;
    }
}

/// The resumed ids must already be known to lie in the vocabulary.
pub(super) fn check_resumed(
    request: &ValidRequest,
    choice: usize,
    tokens: &TokenBytes,
    version: &Arc<WeightVersion>,
) -> Result<(), InvalidResume> {
    let resumed = request.resumed_tokens_of(choice);
    let max_tokens = request.max_tokens_of(choice);
    if resumed.is_empty() {
        return Ok(());
    }
    if resumed.len() > max_tokens {
        return Err(InvalidResume::TooLong { tokens: resumed.len(), max_tokens });
    }
    let mut state = ChoiceState::new(request, choice, tokens);
    for (position, &id) in resumed.iter().enumerate() {
        if state.finish.is_some() {
            return Err(InvalidResume::AfterEnd { position: position - 1 });
        }
        if !state.sampler.grammar_allows(id).map_err(|error| InvalidResume::Grammar(error.to_string()))? {
            return Err(InvalidResume::Forbidden { id, position });
        }
        state.accept(request, tokens, id, version);
    }
    Ok(())
}
