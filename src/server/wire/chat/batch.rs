//! `POST /v1/chat/completions/batch`: several conversations under one set of options.

use schemars::JsonSchema;
use serde::Serialize;

use super::reply::Choice;
use super::{ChatFields, ChatFormat, Messages};
use crate::engine::Delta;
use crate::server::wire::format::{Context, Format, NoFields, Parsed};
use crate::server::wire::options::MAX_CHOICES;
use crate::server::wire::parsing::Parsing;
use crate::server::wire::reading::{Lazy, List, Result, ServedModel, request_type};
use crate::server::wire::token_view::PromptFields;

request_type! {
    #[schemars(example = serde_json::json!({
        "messages": [[{"role": "user", "content": "Name a city."}], [{"role": "user", "content": "Name a river."}]],
        "max_tokens": 8,
    }))]
    pub struct ChatBatchRequest<'a> {
        /// A list of conversations.
        messages: List<Lazy<'a, Messages<'a>>, 1, MAX_CHOICES>,
    }
    includes { fields: ChatFields<'a> }
    checks { model: Option<ServedModel> }
    refuses ["audio", "echo"]
}

/// Prompts differ here, so each choice reports its own.
#[derive(Serialize, JsonSchema)]
pub struct ChatBatchChoice {
    #[serde(flatten)]
    choice: Choice,
    #[serde(flatten)]
    prompt: PromptFields,
}

pub struct ChatBatchFormat(ChatFormat);

impl Format for ChatBatchFormat {
    const PATH: &'static str = "/v1/chat/completions/batch";
    const OBJECTS: [&'static str; 2] = ChatFormat::OBJECTS;
    const OPENS_CHOICES: bool = ChatFormat::OPENS_CHOICES;
    type Request<'a> = ChatBatchRequest<'a>;
    type Choice = ChatBatchChoice;
    type Header = NoFields;

    fn parse(parsing: &Parsing, body: ChatBatchRequest) -> Result<Parsed<Self>> {
        let Parsed { request, stream, format } =
            body.fields.parse("chatcmpl", parsing, body.model, &body.messages.0)?;
        Ok(Parsed { request, stream, format: Self(format) })
    }

    fn header(&self, _: &Context, _: Option<&Delta>) -> NoFields {
        NoFields {}
    }

    fn choice(&mut self, context: &Context, delta: Delta) -> ChatBatchChoice {
        let prompt = self.0.view.prompt_fields(context, &delta).or_null();
        ChatBatchChoice { choice: self.0.choice(context, delta), prompt }
    }
}
