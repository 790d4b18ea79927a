//! The `usage` of a reply.

use schemars::JsonSchema;
use serde::Serialize;

use crate::engine::{ChoiceUsage, ValidRequest};

#[derive(Clone, Default, Serialize, JsonSchema)]
pub struct Usage {
    pub prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptDetails,
    completion_tokens_details: CompletionDetails,
}

#[derive(Clone, Default, Serialize, JsonSchema)]
struct PromptDetails {
    cached_tokens: usize,
}

/// These fields count the tokens of the request's `prediction`. If it has none, they count the server's draft tokens.
#[derive(Clone, Default, Serialize, JsonSchema)]
struct CompletionDetails {
    accepted_prediction_tokens: usize,
    rejected_prediction_tokens: usize,
}

impl Usage {
    pub fn cached_tokens(&self) -> usize {
        self.prompt_tokens_details.cached_tokens
    }

    /// Sums the usage of a request's choices. A prompt counts once, however many choices it has.
    pub fn of(request: &ValidRequest, choices: &[ChoiceUsage]) -> Self {
        let mut usage = Self { prompt_tokens: request.prompt_tokens(), ..Self::default() };
        for (index, choice) in choices.iter().enumerate() {
            usage.completion_tokens += choice.generated_tokens;
            let [accepted, rejected] = choice.prediction.unwrap_or([choice.accepted_drafts, choice.rejected_drafts]);
            usage.completion_tokens_details.accepted_prediction_tokens += accepted;
            usage.completion_tokens_details.rejected_prediction_tokens += rejected;
            let is_first_of_prompt = index % request.choices_per_prompt == 0;
            let counted_elsewhere =
                if is_first_of_prompt { request.shared_tokens(index) } else { request.prompt_of(index).len() };
            usage.prompt_tokens_details.cached_tokens += choice.cached_tokens.saturating_sub(counted_elsewhere);
        }
        usage.total_tokens = usage.prompt_tokens + usage.completion_tokens;
        usage
    }
}
