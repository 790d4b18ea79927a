//! `POST /v1/chat/completions`.

mod batch;
mod messages;
mod prompt;
mod reply;
mod tool_choice;

use std::sync::Arc;

pub use batch::ChatBatchFormat;
pub(super) use messages::Messages;
pub(super) use prompt::{Effort, TemplateFields};
use reply::Choice;

use super::error::ApiError;
use super::format::{Context, Format, Parsed};
use super::generation::{GenerationFields, PendingPrompt, RouteOptions};
use super::options::{Delivery, MaxTokens, TopLogprobs};
use super::parsing::Parsing;
use super::reading::{Lazy, Result, ServedModel, request_type};
use super::token_view::{PromptFields, TokenView};
use crate::engine::{Delta, GenerationRequest, OutputRules};
use crate::sampling::LogprobMode;

request_type! {
    #[schemars(example = serde_json::json!({
        "messages": [{"role": "user", "content": "Name a city."}], "max_tokens": 8, "logprobs": true, "top_logprobs": 2,
    }))]
    pub struct ChatRequest<'a> {
        messages: Lazy<'a, Messages<'a>>,
    }
    includes { fields: ChatFields<'a> }
    checks { model: Option<ServedModel> }
    refuses ["audio", "echo"]
}

request_type! {
    /// The options of a chat, which a batch's conversations share.
    struct ChatFields<'a> {
        /// The most tokens to generate. The limit is cut to what the context has room for, and 0 only scores the
        /// prompt.
        max_completion_tokens: Option<Lazy<'a, MaxTokens>>,
        /// The most tokens to generate, if `max_completion_tokens` is left out.
        max_tokens: Option<Lazy<'a, MaxTokens>>,
        logprobs: Option<bool>,
        /// The number of alternatives to report for each token. Any number above 0 needs `logprobs`.
        top_logprobs: Option<TopLogprobs>,
        add_special_tokens: Option<bool>,
    }
    includes { template: TemplateFields<'a>, generation: GenerationFields<'a>, delivery: Delivery<'a> }
}

impl<'a> ChatFields<'a> {
    fn parse(
        self,
        id_prefix: &'static str,
        parsing: &Parsing,
        model: Option<ServedModel>,
        conversations: &[Lazy<'a, Messages<'a>>],
    ) -> Result<Parsed<ChatFormat>> {
        let service = parsing.service;
        let Self { template, generation, delivery, add_special_tokens, .. } = self;
        let (mut tools, style) = (template.tools.options()?, &service.tool_style);
        let structure = generation.structure.structure().and_then(|answer| tools.structure(style, answer));
        let limit = Lazy::get_optional(&self.max_completion_tokens.or(self.max_tokens))?;
        let top = self.top_logprobs.map_or(0, |top| top.0);
        let logprobs = generation.logprobs.counts((self.logprobs == Some(true)).then_some(top));
        if top > 0 && logprobs.top.is_none() {
            return Err(ApiError::invalid("top_logprobs", format!("of {top} needs `logprobs` to be true")));
        }
        let read = |messages: &Lazy<'a, Messages<'a>>, limit| {
            let text = template.render(messages, &tools.listed)?;
            Ok(parsing.encode(messages.field.path(), &text, add_special_tokens == Some(true), limit)?.into())
        };
        let prompts = conversations.iter().map(|messages| PendingPrompt {
            field: messages.field.path(),
            read: Box::new(move |limit| read(messages, limit)),
        });
        let route = RouteOptions {
            id_prefix,
            model,
            prompts: prompts.collect(),
            max_tokens: limit.map_or(GenerationRequest::REST_OF_CONTEXT, |limit| limit.0),
            defaults: &service.info.defaults.sampling,
            logprobs,
            mode: generation
                .logprobs
                .logprobs_mode
                .map(Into::into)
                .or(service.limits.logprobs_mode)
                .unwrap_or(LogprobMode::Raw),
            output: OutputRules {
                starts_text: !template.continues_message(),
                thinking_markers: service.thinking_markers,
                calls: tools.reader(style, delivery.stream().is_some()),
                ..OutputRules::default()
            },
            structure: structure?,
        };
        let request = Arc::new(generation.into_request(parsing, &delivery, route)?);
        Ok(Parsed {
            request,
            stream: delivery.stream(),
            format: ChatFormat { view: TokenView::new(service, &delivery, logprobs) },
        })
    }
}

pub struct ChatFormat {
    pub(super) view: TokenView,
}

impl ChatFormat {
    pub(super) fn parse_as(id_prefix: &'static str, parsing: &Parsing, body: ChatRequest) -> Result<Parsed<Self>> {
        body.fields.parse(id_prefix, parsing, body.model, &[body.messages])
    }
}

impl Format for ChatFormat {
    const PATH: &'static str = "/v1/chat/completions";
    const OBJECTS: [&'static str; 2] = ["chat.completion", "chat.completion.chunk"];
    const OPENS_CHOICES: bool = true;
    type Request<'a> = ChatRequest<'a>;
    type Choice = Choice;
    type Header = PromptFields;

    fn parse(parsing: &Parsing, body: ChatRequest) -> Result<Parsed<Self>> {
        Self::parse_as("chatcmpl", parsing, body)
    }

    fn header(&self, context: &Context, first: Option<&Delta>) -> PromptFields {
        let Some(delta) = first else { return PromptFields::default() };
        let mut fields = self.view.prompt_fields(context, delta);
        if !context.streamed {
            return fields.or_null();
        }
        // vLLM's clients look for the ids in a stream's very first chunk, and ours beside the prompt's logprobs.
        if reply::is_opening(delta) {
            fields.prompt_token_ids = self.view.prompt_ids(context, delta).map(Some);
        }
        fields
    }

    fn choice(&mut self, context: &Context, delta: Delta) -> Choice {
        Choice::of(context, self.view, delta)
    }
}
