//! The code shared by the formats that have a [`Conversation`](crate::chat::Conversation): Chat Completions, Responses
//! and Messages. Each format reads its own messages and tools, and this module builds the engine's request. The same
//! conversation therefore gives bit-identical results in every format.

mod template;
mod tools;

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;
pub use template::{Effort, RenderedChat, TemplateFields, check_size, render};
pub use tools::{FunctionName, TOOL_COPIES, check_tools, repeated_name, tool_definition, tool_for_template};

use super::body::to_json;
use super::choices::{Context, Parsed};
use super::error::ApiError;
use super::generation::{GenerationFields, PendingPrompt, RouteOptions};
use super::options::{AnswerSchema, Delivery, MaxTokens, Structure, TopLogprobs, check_agrees};
use super::output_items::OutputItems;
use super::parsing::MAX_TOKENS;
use super::reading::{Count, Field, Result, ServedModel, request_type};
use super::service::Service;
use super::token_view::TokenView;
use crate::chat::{Ending, Messages, Tools};
use crate::engine::{OutputRules, SampledTokens};
use crate::sampling::LogprobMode;

request_type! {
    /// The options of a chat completion. The Responses and Messages routes accept them too, in addition to their own.
    pub struct ChatOptions<'a> {
        /// The most tokens to generate. It is capped at the room left in the context, and 0 only scores the prompt.
        max_completion_tokens: Option<MaxTokens>,
        /// The most tokens to generate, if `max_completion_tokens` is left out.
        max_tokens: Option<MaxTokens>,
        logprobs: Option<bool>,
        /// The number of alternatives to report for each token. Any number above 0 needs `logprobs`.
        pub top_logprobs: Option<TopLogprobs>,
        add_special_tokens: Option<bool>,
    }
    includes { pub template: TemplateFields<'a>, pub generation: GenerationFields<'a>, delivery: Delivery<'a> }
    checks { model: Option<ServedModel> }
    refuses ["audio"]
}

/// A conversation's messages, not yet read. A batch reads one conversation at a time, so it stops at the first bad one
/// without the cost of reading the rest.
pub struct PendingMessages<'a> {
    /// The request field that an error about the prompt names.
    pub field: &'a str,
    pub read: Box<dyn FnOnce() -> Result<Messages> + 'a>,
}

/// The parts of a request that each format reads in its own way.
pub struct ChatInput<'a> {
    pub id_prefix: &'static str,
    pub conversations: Vec<PendingMessages<'a>>,
    pub tools: Tools,
    pub answer_schema: Option<AnswerSchema>,
    /// The template's `enable_thinking`, if a route-specific field sets it.
    pub enables_thinking: Option<bool>,
}

impl ChatOptions<'_> {
    /// Sets the token limit from the route-specific field `origin`. Fails if the request also gives a different limit.
    pub fn set_max_tokens(&mut self, limit: usize, origin: &str) -> Result<()> {
        for (name, given) in [("max_tokens", &self.max_tokens), ("max_completion_tokens", &self.max_completion_tokens)]
        {
            check_agrees(name, given.as_ref().map(|given| given.0), origin, limit)?;
        }
        self.max_completion_tokens = Some(Count(limit));
        Ok(())
    }

    /// Turns logprobs on, as the route-specific field `origin` asks. Fails if `logprobs` is false.
    pub fn enable_logprobs(&mut self, origin: &str) -> Result<()> {
        check_agrees("logprobs", self.logprobs.replace(true), origin, true)
    }

    pub fn into_request(self, body: &Field, input: ChatInput) -> Result<Parsed<TokenView>> {
        let Field { service, parsing, .. } = *body;
        let Self { template, generation, delivery, add_special_tokens, model, .. } = self;
        let ChatInput { id_prefix, conversations, mut tools, answer_schema, enables_thinking } = input;
        let chat_model = &service.info.chat;

        let top = self.top_logprobs.map_or(0, |top| top.0);
        let logprobs = generation.logprobs.counts((self.logprobs == Some(true)).then_some(top));
        if top > 0 && logprobs.top.is_none() {
            return Err(ApiError::invalid("top_logprobs", format!("of {top} needs `logprobs` to be true")));
        }
        let answer = generation.structure.structure(answer_schema)?;
        let structure = reply_structure(body, &mut tools, answer)?;
        let ending = template.ending()?;
        let output = OutputRules {
            starts_text: ending != Ending::Continued,
            thinking_markers: chat_model.thinking_markers,
            calls: tools.reader(chat_model.tool_style.as_ref()),
            ..OutputRules::default()
        };

        let tools = Arc::new(tools);
        let mut prompts = Vec::new();
        for PendingMessages { field, read } in conversations {
            let template = &template;
            let tools = Arc::clone(&tools);
            let encode = move |limit| {
                let conversation = template.conversation(read()?, tools, enables_thinking)?;
                render(parsing, field, conversation)?.encode(parsing, field, add_special_tokens == Some(true), limit)
            };
            prompts.push(PendingPrompt { field, read: Box::new(encode) });
        }
        let limit = self.max_completion_tokens.or(self.max_tokens);
        let asked_mode = generation.logprobs.logprobs_mode.map(Into::into);
        let route = RouteOptions {
            id_prefix,
            model,
            prompts,
            max_tokens: limit.map_or(SampledTokens::REST_OF_CONTEXT, |limit| limit.0),
            defaults: &service.info.defaults.sampling,
            logprobs,
            mode: asked_mode.or(service.limits.logprobs_mode).unwrap_or(LogprobMode::Raw),
            output,
            structure,
        };
        let request = Arc::new(generation.into_request(parsing, &delivery, route)?);
        Ok(Parsed { request, stream: delivery.stream(), format: TokenView::new(service, &delivery, logprobs) })
    }
}

/// Returns the grammar for the whole reply, including tool calls. `answer` is the grammar that the request gave for the
/// reply's text.
fn reply_structure(body: &Field, tools: &mut Tools, answer: Option<Structure>) -> Result<Option<Structure>> {
    let (answer_field, answer) = answer.map(|answer| (answer.field, answer.source)).unzip();
    let field = match answer_field {
        Some(field) if !tools.must_call() => field,
        _ => "tools".to_owned(),
    };
    let source = tools
        .grammar(body.service.info.chat.tool_style.as_ref(), answer)
        .map_err(|error| tools::refusal(error, &field))?;
    Ok(source.map(|source| Structure { field, source }))
}

/// These methods are for Responses and Messages, whose requests have one conversation and one choice.
impl ChatOptions<'_> {
    pub fn into_output_items(self, body: &Field, input: ChatInput, service: Arc<Service>) -> Result<OutputItems> {
        let parsed = self.into_request(body, input)?;
        if parsed.request.choices() > 1 {
            return Err(ApiError::invalid("n", "must be 1 on this route"));
        }
        Ok(OutputItems::new(Context::new(service, &parsed, body.parsing.time), parsed.format))
    }

    /// Returns a JSON reply with the number of tokens in the prompt.
    pub fn count_tokens(self, body: &Field, mut input: ChatInput, object: &'static str) -> Result<String> {
        body.refuse_members(["truncate_prompt_tokens"])?;
        let PendingMessages { field, read } = input.conversations.remove(0);
        let conversation = self.template.conversation(read()?, Arc::new(input.tools), input.enables_thinking)?;
        let chat = render(body.parsing, field, conversation)?;
        let prompt = chat.encode(body.parsing, field, self.add_special_tokens == Some(true), MAX_TOKENS)?;
        Ok(to_json(&TokenCount { object, input_tokens: prompt.tokens().len() }))
    }
}

#[derive(Serialize, JsonSchema)]
pub struct TokenCount {
    object: &'static str,
    input_tokens: usize,
}
