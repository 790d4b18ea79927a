//! Combines the fields that all generation routes share with a route's own fields, to build the engine's request.

use std::collections::HashSet;
use std::sync::Arc;

use super::error::ApiError;
use super::options::{
    Delivery, LogprobCounts, LogprobFields, Prediction, ResumedIds, SamplingFields, Side, StopFields, Structure,
    StructureFields, TruncationFields, cuts_an_image, random_seed, refuse_echo, resumed_tokens,
};
use super::parsing::{MAX_TOKENS, Parsing};
use super::reading::{Count, Integer, Lazy, Result, ServedModel, request_type};
use super::served::{require_generation, tasks_of, unserved};
use crate::budget::Purpose;
use crate::engine::{InvalidRequest, OutputRules, Outputs, Prompt, Request, SampledTokens, ValidRequest};
use crate::sampling::{LogprobMode, SamplingParams};

request_type! {
    /// The fields that all generating routes share. They are in the body itself on the OpenAI routes, and in
    /// `sampling_params` on the generate route.
    pub struct GenerationFields<'a> {
        /// The first position to include in `routed_experts`, on a server that returns routed experts.
        routed_experts_prompt_start: Option<Lazy<'a, Count<0, { u32::MAX as usize }>>>,
        /// A guess at the reply, which is used as a draft. A good guess makes the reply faster, and no guess changes a
        /// token.
        prediction: Option<Prediction<'a>>,
        /// The tokens that this request had already generated, or a list of them for each choice. The reply has only
        /// the rest, with the tokens, text and logprobs that it would have had.
        resume_token_ids: Option<Lazy<'a, ResumedIds>>,
        /// The most reasoning tokens, after which the server closes the reasoning. -1 sets no limit.
        pub thinking_token_budget: Option<Integer<-1, { u32::MAX as i128 }>>,
    }
    includes {
        pub sampling: SamplingFields<'a>,
        pub stopping: StopFields<'a>,
        pub logprobs: LogprobFields<'a>,
        pub structure: StructureFields<'a>,
        truncation: TruncationFields
    }
}

/// A prompt that hasn't been tokenized yet. Tokenizing is the costly part, so it comes after the other checks.
pub struct PendingPrompt<'a> {
    pub field: &'a str,
    /// Tokenizes the prompt, given a token limit. It may refuse a text that is far over the limit without tokenizing
    /// it.
    pub read: Box<dyn FnOnce(usize) -> Result<Prompt> + 'a>,
}

/// The parts of a request that each route reads in its own way.
pub struct RouteOptions<'a> {
    pub id_prefix: &'static str,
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
        require_generation(&tasks_of(service, route.model.as_ref()))?;
        let end_ids = &service.info.defaults.end_ids;
        let max_tokens = route.max_tokens;
        let choices_per_prompt = self.sampling.choices_per_prompt(route.prompts.len())?;
        let output = self.stopping.into_rules(&service.info.defaults, route.output);
        let choices = route.prompts.len() * choices_per_prompt;
        let resumed = self.resume_token_ids.as_ref().map_or(Ok(Vec::new()), |ids| resumed_tokens(ids, choices))?;
        if output.echo {
            refuse_echo(&resumed)?;
        }
        let is_seeded = self.sampling.given_seed().is_some();
        let ending_ids = [&end_ids[..], &output.stop_ids].concat();
        let suppressed_ids = &service.info.defaults.suppressed_ids;
        let sampling = self.sampling.into_params(route.defaults, max_tokens, ending_ids, suppressed_ids)?;
        let specs = self.logprobs.specs(route.logprobs, route.mode, output.echo)?;
        let salt = delivery.queue.cache_salt.unwrap_or_default();

        let context = service.info.capacity.max_model_len;
        let reply_room = if max_tokens == SampledTokens::REST_OF_CONTEXT { 1 } else { max_tokens };
        let kept = self.truncation.kept_tokens(context, reply_room)?;
        let thinking_tokens = self.thinking_token_budget.and_then(|budget| usize::try_from(budget.0).ok());

        // Each prompt's length is checked as soon as it is tokenized, so that a bad prompt stops the tokenizing of the
        // rest.
        let read_prompt = |PendingPrompt { field, read }| {
            let prompt = match kept {
                Some(kept) => {
                    let keeps_end = self.truncation.truncation_side != Some(Side::Right);
                    read(MAX_TOKENS.max(context))?.truncated(kept, keeps_end).ok_or_else(cuts_an_image)?
                }
                None => read(context)?,
            };
            prompt.check_length(max_tokens, context).map_err(|error| refusal(error, field))?;
            Ok(prompt)
        };
        let compile = |Structure { field, source }| parsing.grammar(&field, salt, &source);
        let mut prompts: Vec<_> = route.prompts.into_iter().map(read_prompt).collect::<Result<_>>()?;
        match &parsing.claimed_seeds {
            Some(seeds) => seed_repeats(&mut prompts, |prompt| *seeds.get(prompt * choices_per_prompt)?),
            None if !is_seeded => seed_repeats(&mut prompts, |_| Some(random_seed())),
            None => {}
        }
        let shortest = prompts.iter().map(|prompt| prompt.tokens().len()).min().unwrap_or(0);
        let has_routed_experts = service.limits.routed_experts_form.is_some();
        let last_start = if has_routed_experts { shortest } else { usize::MAX };
        let routed_experts_start = self.routed_experts_prompt_start.map_or(Ok(0), |start| start.at_most(last_start))?;
        let outputs = Outputs {
            tokens: (max_tokens > 0).then_some(SampledTokens { max_tokens, logprobs: specs.generated }),
            prompt_scores: self.logprobs.prompt_scores(specs.prompt, &prompts, delivery.stream().is_some())?,
            has_prompt_logits: false,
        };
        let request = Request {
            adapter: route.model.and_then(|model| model.0),
            choices_per_prompt,
            sampling: Arc::new(sampling),
            grammar: route.structure.map(compile).transpose()?,
            thinking_budget: thinking_tokens
                .and_then(|most| service.info.chat.thinking_budget(most, &service.info.tokenizer)),
            predictions: match &parsing.claimed_tokens {
                Some(claimed) => joined(&resumed, claimed),
                None => self.prediction.iter().map(Prediction::tokens).collect::<Result<_>>()?,
            },
            resumed_tokens: joined(&resumed, &parsing.resumed_tokens),
            breakpoints: parsing.breakpoints.clone(),
            routed_experts_start: has_routed_experts.then_some(routed_experts_start),
            output_rules: output,
            ..delivery.queue.request(parsing, route.id_prefix, prompts, outputs)
        };
        // Validation takes the resumed tokens through a copy of the grammar.
        let grammar = request.grammar.as_ref().filter(|_| !request.resumed_tokens.is_empty());
        let checking_bytes = grammar.map_or(0, |grammar| grammar.sequence_bytes() + request.grammar_growth_bytes());
        let _checking = parsing.budget.charge(Purpose::Work, checking_bytes)?;
        ValidRequest::new(request, &service.info).map_err(|error| match (error, &self.resume_token_ids) {
            (InvalidRequest::ResumedTokens { choice, cause }, Some(ids)) => {
                let index = if ids.field.value[0].is_array() { format!("[{choice}]") } else { String::new() };
                ApiError::invalid(&format!("{}{index}", ids.field.path()), cause.to_string())
            }
            (error, _) => refusal(error, "body"),
        })
    }
}

/// Joins two lists that have tokens for each choice. An empty list has no tokens for any choice.
fn joined(first: &[Arc<[u32]>], second: &[Arc<[u32]>]) -> Vec<Arc<[u32]>> {
    let of_choice =
        |choice: usize| first.get(choice).into_iter().chain(second.get(choice)).flat_map(|ids| ids.iter().copied());
    (0..first.len().max(second.len())).map(|choice| of_choice(choice).collect()).collect()
}

/// Gives each prompt that repeats an earlier one its own seed, which `seed_of` returns for the prompt's index. The
/// sampling noise depends only on the seed and the tokens, so with a shared seed the repeats would all get the same
/// reply.
fn seed_repeats(prompts: &mut [Prompt], seed_of: impl Fn(usize) -> Option<u64>) {
    let mut seen = HashSet::new();
    for (index, prompt) in prompts.iter_mut().enumerate() {
        if !seen.insert(Arc::clone(prompt.tokens())) {
            prompt.seed = seed_of(index);
        }
    }
}

/// Turns the engine's reason for refusing a request into an API error. `field` is where the prompt came from.
pub fn refusal(error: InvalidRequest, field: &str) -> ApiError {
    match error {
        InvalidRequest::Unserved(tasks) => unserved(&tasks),
        InvalidRequest::AdaptedVision => ApiError::invalid("model", format!("can't take images: {error}")),
        InvalidRequest::MissingImage => ApiError::invalid(field, "has the tokens of an image, but not the image")
            .with_advice("Send it in `content_parts`, on the generate route or /v1/completions."),
        InvalidRequest::EmptyPrompt => ApiError::invalid(field, "must have at least 1 token; got 0"),
        InvalidRequest::PromptTooLong { tokens, max_model_len } => {
            ApiError::context_overflow(field, tokens, max_model_len)
        }
        InvalidRequest::TooManyLogprobEntries(_) => ApiError::too_many_logprobs(error),
        InvalidRequest::ResumedTokens { .. } => ApiError::invalid(field, format!("can't be continued: {error}")),
        // The request's field types rule out the other errors, so any of them is a bug in the server.
        _ => ApiError::internal(error),
    }
}
