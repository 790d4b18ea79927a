//! Validates a request, so that the rest of the engine can rely on it.

use std::ops::Deref;
use std::sync::Arc;

use super::cost::ReplySizes;
use super::{Prompt, Request};
use crate::engine::adapter::Adapter;
use crate::engine::info::ModelInfo;
use crate::model::Routing;
use crate::sampling::LogprobSpec;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum InvalidRequest {
    #[error("the request has no choices")]
    NoChoices,
    #[error("a prompt has no tokens")]
    EmptyPrompt,
    #[error("a prompt has {tokens} tokens, and the context holds {max_model_len}, the reply included")]
    PromptTooLong { tokens: usize, max_model_len: usize },
    #[error("the token id {0} is not in the vocabulary")]
    UnknownToken(u32),
    #[error("the sampling parameter `{0}` is out of range")]
    SamplingParameter(&'static str),
    #[error("the reply could hold more than {0} logprobs")]
    TooManyLogprobEntries(usize),
}

impl Prompt {
    /// Checks that the prompt isn't empty, and that it leaves room for a reply if there is to be one.
    pub fn check_length(&self, max_tokens: usize, max_model_len: usize) -> Result<(), InvalidRequest> {
        match self.tokens().len() {
            0 => Err(InvalidRequest::EmptyPrompt),
            tokens if tokens + max_tokens.min(1) > max_model_len => {
                Err(InvalidRequest::PromptTooLong { tokens, max_model_len })
            }
            _ => Ok(()),
        }
    }
}

/// A request that fits the model that it was checked against. Only [`Self::new`] can make one.
pub struct ValidRequest {
    request: Request,
    applied_adapter: Option<Arc<Adapter>>,
    max_model_len: usize,
    sizes: ReplySizes,
}

impl ValidRequest {
    pub fn new(mut request: Request, model: &ModelInfo) -> Result<Self, InvalidRequest> {
        let max_model_len = model.capacity.max_model_len;
        let vocabulary = model.tokenizer.bytes().vocabulary();
        if request.choices() == 0 {
            return Err(InvalidRequest::NoChoices);
        }
        for prompt in &request.prompts {
            prompt.check_length(request.outputs.max_tokens(), max_model_len)?;
        }
        if let Some(&id) = token_ids(&request).find(|&&id| id as usize >= vocabulary) {
            return Err(InvalidRequest::UnknownToken(id));
        }
        if let Some((name, _)) = request.sampling.broken_rule() {
            return Err(InvalidRequest::SamplingParameter(name));
        }
        let applied_adapter = request.adapter.clone().or_else(|| model.own_adapter.clone());
        if let Some(adapter) = &applied_adapter {
            request.cache_scope = request.cache_scope.with_adapter(adapter.digest);
        }
        let routed_expert_bytes_per_position =
            request.routed_experts_start.and(model.routing.as_ref()).map_or(0, Routing::position_bytes);
        let sizes = ReplySizes::new(&request, model.tokenizer.bytes(), routed_expert_bytes_per_position);
        let valid = Self { request, applied_adapter, max_model_len, sizes };
        if valid.max_entries() > valid.max_logprob_cells {
            return Err(InvalidRequest::TooManyLogprobEntries(valid.max_logprob_cells));
        }
        Ok(valid)
    }

    /// Returns the adapter that the request chose, or else the model's own.
    pub fn applied_adapter(&self) -> Option<&Arc<Adapter>> {
        self.applied_adapter.as_ref()
    }

    pub(super) fn sizes(&self) -> &ReplySizes {
        &self.sizes
    }

    /// Returns `max_tokens`, limited to the room that the prompt leaves in the context.
    pub fn max_tokens_of(&self, choice: usize) -> usize {
        self.outputs.max_tokens().min(self.max_model_len - self.prompt_of(choice).len())
    }

    /// Counts the logprob entries in the largest reply that the request allows. A request is refused up front on this
    /// count, so that a failure never depends on what was sampled.
    fn max_entries(&self) -> usize {
        let generated_width = self.outputs.logprobs().map_or(0, LogprobSpec::entries) + self.sizes.support_tokens;
        let scored_width = self.outputs.prompt_logprobs().map_or(0, LogprobSpec::entries);
        let of_choice =
            |choice| self.max_tokens_of(choice) * generated_width + (self.prompt_of(choice).len() - 1) * scored_width;
        (0..self.choices()).map(of_choice).sum()
    }
}

impl Deref for ValidRequest {
    type Target = Request;

    fn deref(&self) -> &Request {
        &self.request
    }
}

/// Yields every id that will be used as an index.
fn token_ids(request: &Request) -> impl Iterator<Item = &u32> {
    let sampling = &request.sampling;
    let specs = request.outputs.logprobs().into_iter().chain(request.outputs.prompt_logprobs());
    (request.prompts.iter().flat_map(|prompt| prompt.tokens().iter()))
        .chain(sampling.allowed_ids.iter().flatten())
        .chain(&sampling.ending_ids)
        .chain(&sampling.suppressed_ids)
        .chain(sampling.bad_words.iter().flatten())
        .chain(sampling.logit_bias.iter().map(|(id, _)| id))
        .chain(specs.flat_map(|spec| &spec.named_ids))
}
