//! Joins the fields that all generating routes share with a route's own, into a request for the engine.

use std::sync::Arc;

use super::error::ApiError;
use super::options::{
    Delivery, LogprobCounts, LogprobFields, Prediction, SamplingFields, StopFields, Structure, StructureFields,
};
use super::parsing::Parsing;
use super::reading::{Count, Lazy, Result, ServedModel, request_type};
use crate::engine::{CacheScope, GenerationRequest, InvalidRequest, OutputRules, Prompt, ValidRequest};
use crate::sampling::{LogprobMode, SamplingParams};

request_type! {
    /// The fields that all generating routes share. They are in the body itself on the OpenAI routes, and in
    /// `sampling_params` on the generate route.
    pub struct GenerationFields<'a> {
        /// The first position in `routed_experts`, on a server that returns those.
        routed_experts_prompt_start: Option<Lazy<'a, Count<0, { u32::MAX as usize }>>>,
        /// A guess at the reply. Where it is right, the reply comes sooner. It changes no token.
        prediction: Option<Prediction<'a>>,
    }
    includes {
        pub sampling: SamplingFields<'a>,
        stopping: StopFields<'a>,
        pub logprobs: LogprobFields<'a>,
        pub structure: StructureFields<'a>
    }
}

/// A prompt that hasn't been tokenized yet. Tokenizing is the costly part, so it comes after the other checks.
pub struct PendingPrompt<'a> {
    pub field: &'a str,
    pub read: Box<dyn FnOnce() -> Result<Prompt> + 'a>,
}

/// What a route reads for itself.
pub struct RouteOptions<'a> {
    pub id_prefix: &'static str,
    pub alias: Option<&'a str>,
    pub model: Option<ServedModel>,
    pub prompts: Vec<PendingPrompt<'a>>,
    pub max_tokens: usize,
    pub defaults: &'a SamplingParams,
    pub logprobs: LogprobCounts,
    pub mode: LogprobMode,
    /// The route's own output rules. The rules for stopping are filled in later, from the shared fields.
    pub output: OutputRules,
    pub structure: Option<Structure>,
}

impl GenerationFields<'_> {
    pub fn into_request(self, parsing: &Parsing, delivery: &Delivery, route: RouteOptions) -> Result<ValidRequest> {
        let service = parsing.service;
        let (end_ids, max_tokens) = (&service.info.defaults.end_ids, route.max_tokens);
        let choices_per_prompt = self.sampling.choices_per_prompt(route.prompts.len())?;
        let output = self.stopping.into_rules(end_ids, route.output);
        let sampling =
            self.sampling.into_params(route.defaults, max_tokens, [&end_ids[..], &output.stop_ids].concat())?;
        let specs = self.logprobs.specs(route.logprobs, route.mode, output.echo)?;
        let salt = delivery.cache_salt.unwrap_or_default();

        // Each prompt is checked as it is read, so that none is tokenized in vain.
        let read_prompt = |PendingPrompt { field, read }| {
            let prompt = read()?;
            prompt
                .check_length(max_tokens, service.info.capacity.max_model_len)
                .map_err(|error| refusal(error, field))?;
            Ok(prompt)
        };
        let compile = |Structure { field, source }| parsing.grammar(&field, salt, &source);
        let prompts: Vec<_> = route.prompts.into_iter().map(read_prompt).collect::<Result<_>>()?;
        let shortest = prompts.iter().map(|prompt| prompt.tokens.len()).min().unwrap_or(0);
        let has_routes = service.limits.route_form.is_some();
        let last_start = if has_routes { shortest } else { usize::MAX };
        let first_route = self.routed_experts_prompt_start.map_or(Ok(0), |start| start.at_most(last_start))?;
        let request = GenerationRequest {
            id: format!("{}-{:032x}", route.id_prefix, rand::random::<u128>()),
            tenant: parsing.budget.tenant(),
            alias: route.alias.map(str::to_owned),
            adapter: route.model.and_then(|model| model.0),
            prompts,
            choices_per_prompt,
            max_tokens,
            sampling: Arc::new(sampling),
            grammar: route.structure.map(compile).transpose()?,
            predictions: self.prediction.iter().map(Prediction::tokens).collect::<Result<_>>()?,
            logprobs: specs.generated,
            prompt_logprobs: specs.prompt,
            exposes_prompt_logits: false,
            first_route: has_routes.then_some(first_route),
            max_logprob_cells: service.limits.max_logprob_cells,
            output,
            cache_scope: CacheScope::new(salt),
            priority: delivery.priority.as_ref().map_or(0, |priority| priority.0 as i64),
        };
        ValidRequest::new(request, &service.info).map_err(|error| refusal(error, "body"))
    }
}

/// Turns the engine's reason for refusing a request into an API error. `field` is where the prompt came from.
fn refusal(error: InvalidRequest, field: &str) -> ApiError {
    match error {
        InvalidRequest::EmptyPrompt => ApiError::invalid(field, "must have at least 1 token; got 0"),
        InvalidRequest::PromptTooLong { tokens, max_model_len } => {
            ApiError::context_overflow(field, tokens, max_model_len)
        }
        InvalidRequest::TooManyCells(_) => ApiError::too_many_logprobs(error),
        // The fields' types rule out the rest, so these would be the server's own mistakes.
        _ => ApiError::internal(error),
    }
}
