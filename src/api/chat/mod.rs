//! `POST /v1/chat/completions`.

mod batch;
mod messages;
mod reply;
mod tools;

pub use batch::ChatBatchFormat;
pub(super) use messages::{MessageList, read_messages};
use reply::Choice;
pub(super) use tools::{ToolFields, ToolMode};

use super::choices::{ChoiceFormat, Context, Parsed};
use super::conversation::{ChatInput, ChatOptions, PendingMessages};
use super::options::refuse_echo;
use super::reading::{Field, Result, request_type};
use super::token_view::{PromptFields, TokenView};
use crate::chat::{Ending, Messages, Role};
use crate::engine::Delta;

request_type! {
    #[schemars(example = serde_json::json!({
        "messages": [{"role": "user", "content": "Name a city."}], "max_tokens": 8, "logprobs": true, "top_logprobs": 2,
    }))]
    pub struct ChatRequest<'a> {
        messages: MessageList<'a>,
    }
    includes { fields: ChatFields<'a> }
}

request_type! {
    /// The fields that a batch's conversations share.
    struct ChatFields<'a> {
        /// If true, and the reply has the same role as the last message, its content begins with that message's
        /// content.
        echo: Option<bool>,
    }
    includes { options: ChatOptions<'a>, tools: ToolFields<'a> }
}

/// Returns the text that an echo puts before the reply. As in vLLM, a reply after the generation prompt has the
/// assistant's role, and any other has the role of the last message.
fn echoed_text(messages: &Messages, ending: Ending) -> String {
    match messages.0.last() {
        Some(last) if ending != Ending::GenerationPrompt || last.role == Role::Assistant => last.text(),
        _ => String::new(),
    }
}

impl ChatFields<'_> {
    fn parse(self, body: &Field, lists: &[MessageList]) -> Result<Parsed<ChatFormat>> {
        let ending = self.options.template.ending()?;
        let mut echoes = vec![String::new(); lists.len()];
        let mut conversations = Vec::new();
        for (list, echo) in lists.iter().zip(&mut echoes) {
            let read = move || {
                let messages = read_messages(list)?;
                if self.echo == Some(true) {
                    *echo = echoed_text(&messages, ending);
                }
                Ok(messages)
            };
            conversations.push(PendingMessages { field: list.field.path(), read: Box::new(read) });
        }
        let tools = self.tools.read_tools()?;
        let input =
            ChatInput { id_prefix: "chatcmpl", conversations, tools, answer_schema: None, enables_thinking: None };
        let Parsed { request, stream, format: view } = self.options.into_request(body, input)?;
        if self.echo == Some(true) {
            refuse_echo(&request.resumed_tokens)?;
        }
        Ok(Parsed { request, stream, format: ChatFormat { view, echoes } })
    }
}

pub struct ChatFormat {
    view: TokenView,
    /// For each conversation, the text that its choices' content begins with.
    echoes: Vec<String>,
}

impl ChoiceFormat for ChatFormat {
    const PATH: &'static str = "/v1/chat/completions";
    const OBJECTS: [&'static str; 2] = ["chat.completion", "chat.completion.chunk"];
    const OPENS_CHOICES: bool = true;
    type Request<'a> = ChatRequest<'a>;
    type Choice = Choice;
    type Header = PromptFields;

    fn parse(body: &Field, request: ChatRequest) -> Result<Parsed<Self>> {
        request.fields.parse(body, &[request.messages])
    }

    fn echoed_text(&self, prompt: usize) -> &str {
        &self.echoes[prompt]
    }

    fn header(&self, context: &Context, first: Option<&Delta>) -> PromptFields {
        let Some(delta) = first else { return PromptFields::default() };
        let mut fields = self.view.prompt_fields(context, delta);
        if !context.streamed {
            return fields.or_null();
        }
        // vLLM's clients expect the prompt's token ids in a stream's very first chunk. Our own clients expect them
        // beside the prompt's logprobs, so both chunks carry them.
        if reply::is_opening(delta) {
            fields.prompt_token_ids = self.view.prompt_ids(context, delta).map(Some);
        }
        fields
    }

    fn choice(&mut self, context: &Context, delta: Delta) -> Choice {
        let echo = self.echoed_text(delta.choice / context.request.choices_per_prompt);
        Choice::of(context, self.view, echo, delta)
    }
}
