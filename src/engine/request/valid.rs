//! Checks a request for all that the engine takes for granted.

use std::ops::Deref;
use std::sync::Arc;

use super::{GenerationRequest, Prompt};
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
    #[error("the reply would hold more than {0} logprobs")]
    TooManyCells(usize),
}

impl Prompt {
    /// Checks that the prompt isn't empty, and that it leaves room for a reply if there is to be one.
    pub fn check_length(&self, max_tokens: usize, max_model_len: usize) -> Result<(), InvalidRequest> {
        match self.tokens.len() {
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
    request: GenerationRequest,
    applied_adapter: Option<Arc<Adapter>>,
    position_route_bytes: usize,
    max_model_len: usize,
    vocabulary: usize,
}

impl ValidRequest {
    pub fn new(mut request: GenerationRequest, model: &ModelInfo) -> Result<Self, InvalidRequest> {
        let (max_model_len, vocabulary) = (model.capacity.max_model_len, model.tokenizer.bytes().vocabulary());
        if request.choices() == 0 {
            return Err(InvalidRequest::NoChoices);
        }
        request.prompts.iter().try_for_each(|prompt| prompt.check_length(request.max_tokens, max_model_len))?;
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
        let position_route_bytes = request.first_route.and(model.routing.as_ref()).map_or(0, Routing::position_bytes);
        let valid = Self { request, applied_adapter, position_route_bytes, max_model_len, vocabulary };
        if valid.declared_cells() > valid.max_logprob_cells {
            return Err(InvalidRequest::TooManyCells(valid.max_logprob_cells));
        }
        Ok(valid)
    }

    /// Returns the adapter that the request chose, or else the model's own.
    pub fn applied_adapter(&self) -> Option<&Arc<Adapter>> {
        self.applied_adapter.as_ref()
    }

    pub(super) fn position_route_bytes(&self) -> usize {
        self.position_route_bytes
    }

    pub(super) fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// Returns `max_tokens`, as far as the context has room.
    pub fn max_tokens_of(&self, choice: usize) -> usize {
        self.max_tokens.min(self.max_model_len - self.prompt_of(choice).len())
    }

    /// Counts the logprobs that the request's own numbers allow. Refusing on this count, and not midway, spares the
    /// work and keeps failures from depending on what was sampled. The logprobs of an open-ended reply or of a sampling
    /// support are counted later, as they come.
    fn declared_cells(&self) -> usize {
        let width = |spec: Option<&LogprobSpec>| spec.map_or(0, LogprobSpec::cells);
        let is_open_ended = self.max_tokens == GenerationRequest::REST_OF_CONTEXT;
        let of_choice = |choice| {
            let generated = if is_open_ended { 1 } else { self.max_tokens_of(choice) };
            let scored = self.prompt_of(choice).len() - 1;
            generated * width(self.logprobs.as_ref()) + scored * width(self.prompt_logprobs.as_deref())
        };
        (0..self.choices()).map(of_choice).sum()
    }
}

impl Deref for ValidRequest {
    type Target = GenerationRequest;

    fn deref(&self) -> &GenerationRequest {
        &self.request
    }
}

/// Yields every id that will be used as an index.
fn token_ids(request: &GenerationRequest) -> impl Iterator<Item = &u32> {
    let (sampling, specs) = (&request.sampling, request.logprobs.iter().chain(request.prompt_logprobs.as_deref()));
    (request.prompts.iter().flat_map(|prompt| prompt.tokens.iter()))
        .chain(sampling.allowed_ids.iter().flatten())
        .chain(&sampling.ending_ids)
        .chain(sampling.logit_bias.iter().map(|(id, _)| id))
        .chain(specs.flat_map(|spec| &spec.named_ids))
}
