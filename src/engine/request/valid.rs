//! Validates a request, so that the rest of the engine can rely on it.

use std::ops::Deref;
use std::sync::Arc;

use super::branches::{Branches, find_branches};
use super::cost::ReplySizes;
use super::resumed::{InvalidResume, check_resumed};
use super::{Prompt, PromptScores, Request, ScoreKind, ScoredRows};
use crate::engine::adapter::Adapter;
use crate::engine::info::ModelInfo;
use crate::engine::output::Failure;
use crate::engine::version::WeightVersion;
use crate::model::{Routing, Tasks};
use crate::sampling::LogprobSpec;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum InvalidRequest {
    #[error("the request has no choices")]
    NoChoices,
    #[error("the model lacks the head that the request needs")]
    Unserved(Tasks),
    #[error("the adapter also changes the vision tower, which is not supported; merge it into its model")]
    AdaptedVision,
    #[error("a prompt has the tokens of an image, but not the image")]
    MissingImage,
    #[error("a prompt has no tokens")]
    EmptyPrompt,
    #[error("a prompt has {tokens} tokens, and the context holds {max_model_len}, the reply included")]
    PromptTooLong { tokens: usize, max_model_len: usize },
    #[error("the token id {0} is not in the vocabulary")]
    UnknownToken(u32),
    #[error("the sampling parameter `{0}` is out of range")]
    SamplingParameter(&'static str),
    #[error("the scored rows don't fit their prompts")]
    ScoredRows,
    #[error("the resumed part of choice {choice} {cause}")]
    ResumedTokens { choice: usize, cause: InvalidResume },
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

impl PromptScores {
    fn fit(&self, prompts: &[Prompt]) -> bool {
        let needs_next_token = matches!(self.kind, ScoreKind::Logprobs(Some(_)));
        let fits = |(ScoredRows { positions, token_ids }, prompt): (&ScoredRows, &Prompt)| {
            positions.start <= positions.end
                && positions.end + usize::from(needs_next_token) <= prompt.tokens().len()
                && [0, positions.len()].contains(&token_ids.len())
        };
        self.rows.len() == prompts.len() && self.rows.iter().zip(prompts).all(fits)
    }
}

/// A request that fits the model that it was checked against. Only [`Self::new`] can make one.
pub struct ValidRequest {
    request: Request,
    applied_adapter: Option<Arc<Adapter>>,
    has_images: bool,
    max_model_len: usize,
    sizes: ReplySizes,
    /// Each prompt has an entry if the request shares prefixes. Otherwise the list is empty.
    branches: Vec<Branches>,
}

impl ValidRequest {
    pub fn new(mut request: Request, model: &ModelInfo) -> Result<Self, InvalidRequest> {
        let max_model_len = model.capacity.max_model_len;
        let vocabulary = model.tokenizer.bytes().vocabulary();
        if request.choices() == 0 {
            return Err(InvalidRequest::NoChoices);
        }
        let pooled_values = pooled_values(&request, model)?;
        for prompt in &request.prompts {
            prompt.check_length(request.outputs.max_tokens(), max_model_len)?;
        }
        if request.outputs.prompt_scores.as_ref().is_some_and(|scores| !scores.fit(&request.prompts)) {
            return Err(InvalidRequest::ScoredRows);
        }
        if let Some(&id) = token_ids(&request).find(|&&id| id as usize >= vocabulary) {
            return Err(InvalidRequest::UnknownToken(id));
        }
        if let Some((name, _)) = request.sampling.broken_rule() {
            return Err(InvalidRequest::SamplingParameter(name));
        }
        let applied_adapter = request.adapter.clone().or_else(|| model.own_adapter.clone());
        let has_images = request.prompts.iter().any(|prompt| !prompt.images().is_empty());
        if let Ok(input) = &model.images {
            // One placeholder alone may be a token that a model sampled, or that a benchmark drew at random.
            let run = [input.processor.placeholder.id; 2];
            let lacks_image =
                |prompt: &Prompt| prompt.images().is_empty() && prompt.tokens().windows(2).any(|pair| pair == run);
            if request.prompts.iter().any(lacks_image) {
                return Err(InvalidRequest::MissingImage);
            }
        }
        if let Some(adapter) = &applied_adapter {
            if has_images && adapter.adapts_vision {
                return Err(InvalidRequest::AdaptedVision);
            }
            request.cache_scope = request.cache_scope.with_adapter(adapter.digest);
        }
        let routed_expert_bytes_per_position =
            request.routed_experts_start.and(model.routing.as_ref()).map_or(0, Routing::position_bytes);
        let sizes = ReplySizes::new(&request, model.tokenizer.bytes(), routed_expert_bytes_per_position, pooled_values);
        let branches = if request.shares_prefixes { find_branches(&request.prompts) } else { Vec::new() };
        let valid = Self { request, applied_adapter, has_images, max_model_len, sizes, branches };
        for choice in 0..valid.choices() {
            check_resumed(&valid, choice, model.tokenizer.bytes(), &model.first_version)
                .map_err(|cause| InvalidRequest::ResumedTokens { choice, cause })?;
        }
        if valid.max_entries() > valid.max_logprob_cells {
            return Err(InvalidRequest::TooManyLogprobEntries(valid.max_logprob_cells));
        }
        Ok(valid)
    }

    /// Returns the adapter that the request chose, or else the model's own.
    pub fn applied_adapter(&self) -> Option<&Arc<Adapter>> {
        self.applied_adapter.as_ref()
    }

    pub fn has_images(&self) -> bool {
        self.has_images
    }

    /// Fails if the request requires a fingerprint, and `version` would give it another.
    pub fn check_fingerprint(&self, version: &WeightVersion) -> Result<(), Failure> {
        let Some(required) = &self.required_fingerprint else { return Ok(()) };
        let served = version.fingerprint_for(self);
        if served == *required { Ok(()) } else { Err(Failure::OtherFingerprint { served }) }
    }

    pub(super) fn sizes(&self) -> &ReplySizes {
        &self.sizes
    }

    /// Returns the lengths of the prefixes that the choice's prompt shares with the request's others, if the request
    /// shares prefixes.
    pub fn branch_points(&self, choice: usize) -> Arc<[usize]> {
        let branches = self.branches.get(choice / self.choices_per_prompt);
        branches.map(|branches| Arc::clone(&branches.points)).unwrap_or_default()
    }

    /// Counts the leading tokens of the choice's prompt that [`Self::prompt_tokens`] counts for another prompt.
    pub fn shared_tokens(&self, choice: usize) -> usize {
        self.branches.get(choice / self.choices_per_prompt).map_or(0, |branches| branches.shared_tokens)
    }

    /// Counts the tokens of all prompts, and those that choices resume after. A prompt counts once, however many
    /// choices it has, and so does a shared prefix.
    pub fn prompt_tokens(&self) -> usize {
        let of_prompts: usize = self.prompts.iter().map(|prompt| prompt.tokens().len()).sum();
        let shared: usize = self.branches.iter().map(|branches| branches.shared_tokens).sum();
        of_prompts - shared + self.resumed_token_count()
    }

    pub(super) fn resumed_token_count(&self) -> usize {
        self.resumed_tokens.iter().map(|tokens| tokens.len()).sum()
    }

    /// Returns `max_tokens`, limited to the room that the prompt leaves in the context.
    pub fn max_tokens_of(&self, choice: usize) -> usize {
        self.outputs.max_tokens().min(self.max_model_len - self.prompt_of(choice).len())
    }

    /// Returns the most tokens that the choice can add to those that it resumes after.
    pub fn max_new_tokens_of(&self, choice: usize) -> usize {
        self.max_tokens_of(choice) - self.resumed_tokens_of(choice).len()
    }

    /// Counts the logprob entries in the largest reply that the request allows. A request is refused up front on this
    /// count, so that a failure never depends on what was sampled.
    fn max_entries(&self) -> usize {
        let generated_width = self.outputs.logprobs().map_or(0, LogprobSpec::entries) + self.sizes.support_tokens;
        let scored_width = self.outputs.prompt_logprobs().map_or(0, LogprobSpec::entries);
        let of_rows = |rows: &ScoredRows| rows.positions.len() * scored_width + rows.token_id_count();
        let of_choice =
            |choice| self.max_new_tokens_of(choice) * generated_width + self.scored_rows(choice).map_or(0, of_rows);
        (0..self.choices()).map(of_choice).sum()
    }
}

impl Deref for ValidRequest {
    type Target = Request;

    fn deref(&self) -> &Request {
        &self.request
    }
}

/// Checks that the model has the head that the request needs. Returns how many pooled values a scored row gives.
fn pooled_values(request: &Request, model: &ModelInfo) -> Result<usize, InvalidRequest> {
    let tasks = model.tasks_with(request.adapter.as_ref());
    let outputs = &request.outputs;
    let values = match outputs.prompt_scores.as_ref().map(|scores| &scores.kind) {
        _ if !tasks.generates && (outputs.tokens.is_some() || outputs.has_prompt_logits) => None,
        Some(ScoreKind::States) => Some(model.hidden_size),
        Some(ScoreKind::Head) => tasks.head.as_ref().map(|head| head.labels.len()),
        Some(ScoreKind::Logprobs(_)) | None => tasks.generates.then_some(0),
    };
    values.ok_or(InvalidRequest::Unserved(tasks))
}

/// Yields every id that will be used as an index.
fn token_ids(request: &Request) -> impl Iterator<Item = &u32> {
    let sampling = &request.sampling;
    let specs = request.outputs.logprobs().into_iter().chain(request.outputs.prompt_logprobs());
    let scored_rows = request.outputs.prompt_scores.iter().flat_map(|scores| &scores.rows);
    (request.prompts.iter().flat_map(|prompt| prompt.tokens().iter()))
        .chain(request.resumed_tokens.iter().flat_map(|tokens| tokens.iter()))
        .chain(sampling.allowed_ids.iter().flatten())
        .chain(&sampling.ending_ids)
        .chain(&sampling.suppressed_ids)
        .chain(sampling.bad_words.iter().flatten())
        .chain(sampling.logit_bias.iter().map(|(id, _)| id))
        .chain(specs.flat_map(|spec| &spec.named_ids))
        .chain(scored_rows.flat_map(|rows| rows.token_ids.iter().flatten()).filter(|&&id| id != ScoredRows::PADDING))
}
