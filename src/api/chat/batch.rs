//! `POST /v1/chat/completions/batch`: several conversations under one set of options.

use schemars::JsonSchema;
use serde::Serialize;

use super::reply::Choice;
use super::{ChatFields, ChatFormat, MessageList};
use crate::api::choices::{ChoiceFormat, Context, NoFields, Parsed};
use crate::api::options::MAX_CHOICES;
use crate::api::reading::{Field, List, Result, request_type};
use crate::api::token_view::PromptFields;
use crate::engine::Delta;

request_type! {
    #[schemars(example = serde_json::json!({
        "messages": [[{"role": "user", "content": "Name a city."}], [{"role": "user", "content": "Name a river."}]],
        "max_tokens": 8,
    }))]
    pub struct ChatBatchRequest<'a> {
        /// A list of conversations.
        messages: List<MessageList<'a>, 1, MAX_CHOICES>,
    }
    includes { fields: ChatFields<'a> }
}

/// Each conversation in a batch has its own prompt, so each choice carries the prompt's fields.
#[derive(Serialize, JsonSchema)]
pub struct ChatBatchChoice {
    #[serde(flatten)]
    choice: Choice,
    #[serde(flatten)]
    prompt: PromptFields,
}

pub struct ChatBatchFormat(ChatFormat);

impl ChoiceFormat for ChatBatchFormat {
    const PATH: &'static str = "/v1/chat/completions/batch";
    const OBJECTS: [&'static str; 2] = ChatFormat::OBJECTS;
    const OPENS_CHOICES: bool = ChatFormat::OPENS_CHOICES;
    type Request<'a> = ChatBatchRequest<'a>;
    type Choice = ChatBatchChoice;
    type Header = NoFields;

    fn parse(body: &Field, batch: ChatBatchRequest) -> Result<Parsed<Self>> {
        let Parsed { request, stream, format } = batch.fields.parse(body, &batch.messages.0)?;
        Ok(Parsed { request, stream, format: Self(format) })
    }

    fn echoed_text(&self, prompt: usize) -> &str {
        self.0.echoed_text(prompt)
    }

    fn header(&self, _: &Context, _: Option<&Delta>) -> NoFields {
        NoFields {}
    }

    fn choice(&mut self, context: &Context, delta: Delta) -> ChatBatchChoice {
        let prompt = self.0.view.prompt_fields(context, &delta).or_null();
        ChatBatchChoice { choice: self.0.choice(context, delta), prompt }
    }
}
