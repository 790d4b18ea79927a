//! Reads a request in OpenAI's Responses format.

use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::calls::ToolNames;
use super::history::History;
use super::input::Input;
use super::toolbox::Toolbox;
use super::tools::{CallChoice, ToolList, is_hosted};
use crate::api::conversation::{ChatInput, ChatOptions, Effort, PendingMessages};
use crate::api::options::{AnswerSchema, MaxTokens, SchemaValue};
use crate::api::reading::{Declared, Field, Lazy, List, Result, keywords, request_type};
use crate::api::token_view::Ordered;
use crate::api::unread;
use crate::chat::{Message, Messages, Role};

const LOGPROBS: &str = "message.output_text.logprobs";

request_type! {
    #[schemars(example = json!({"input": "Name a city.", "max_output_tokens": 8, "include": [LOGPROBS]}))]
    pub struct ResponsesRequest<'a> {
        input: Option<Input<'a>>,
        /// A system message, for this request only.
        instructions: Option<&'a str>,
        /// The id of a stored response whose conversation this request continues.
        previous_response_id: Option<&'a str>,
        /// Whether to store the response. The default is true.
        pub store: Option<bool>,
        max_output_tokens: Option<MaxTokens>,
        /// With `message.output_text.logprobs`, the reply has logprobs. A `top_logprobs` above 0 turns them on too.
        include: Option<List<&'a str, 0, 64>>,
        reasoning: Option<ReasoningOptions<'a>>,
        text: Option<TextOptions<'a>>,
        tools: Option<ToolList<'a>>,
        tool_choice: Option<CallChoice<'a>>,
        parallel_tool_calls: Option<bool>,
        /// The server never drops input, so a conversation that is too long is refused even with `auto`.
        pub truncation: Option<Truncation>,
    }
    includes { options: ChatOptions<'a> }
    refuses ["background", "context_management", "conversation", "moderation", "prompt"]
    refuses ["system"] with "Use `instructions`."
    refuses ["messages"] with "On this route they go in `input`."
}

keywords! {
    pub enum Truncation { Auto = "auto", Disabled = "disabled" }
}

request_type! {
    struct ReasoningOptions<'a> {
        effort: Option<Effort<'a>>,
    }
}

keywords! {
    enum Verbosity { Medium = "medium" } else unsupported
}

request_type! {
    struct TextOptions<'a> {
        format: Option<TextFormat<'a>>,
    }
    checks { verbosity: Option<Verbosity> }
}

keywords! {
    enum TextFormatType { Text = "text", JsonObject = "json_object", JsonSchema = "json_schema" }
}

request_type! {
    struct TextFormat<'a> {
        r#type: TextFormatType,
        schema: Option<Lazy<'a, SchemaValue>>,
    }
    refuses ["json_schema"] with "On this route the schema is `text.format.schema`."
}

impl TextFormat<'_> {
    fn into_schema(self, body: &Field) -> Result<Option<AnswerSchema>> {
        match (self.r#type, self.schema) {
            (TextFormatType::Text, None) => Ok(None),
            (TextFormatType::Text, Some(schema)) => Err(schema.field.unread()),
            (TextFormatType::JsonSchema, None) => Err(body.missing("text.format.schema")),
            (TextFormatType::JsonObject, None) => {
                Ok(Some(AnswerSchema { field: "text.format.type".to_owned(), schema: SchemaValue::any_object() }))
            }
            (_, Some(schema)) => {
                Ok(Some(AnswerSchema { field: schema.field.path().to_owned(), schema: schema.get()? }))
            }
        }
    }
}

impl<'a> ResponsesRequest<'a> {
    pub(super) fn read_history(&self, body: &Field) -> Result<History> {
        let mut history = History { messages: Messages::default(), toolbox: Toolbox::new(body.parsing.budget) };
        if let Some(tools) = &self.tools {
            history.toolbox.declare(&tools.0)?;
        }
        if let Some(id) = self.previous_response_id {
            history.resume(body, id)?;
        } else if self.input.is_none() {
            return Err(body.missing("input"));
        }
        if let Some(input) = &self.input {
            body.hold_copies(&body.value["input"], 3)?;
            history.add_input(input)?;
        }
        Ok(history)
    }

    pub(super) fn into_chat(
        self,
        body: &Field,
        history: History,
    ) -> Result<(ChatOptions<'a>, ChatInput<'a>, ToolNames)> {
        let History { mut messages, toolbox } = history;
        unread::refuse(body, Self::declares)?;
        // The response repeats some of the request's fields, which takes a copy of them.
        body.hold_copies(body.value, 1)?;
        if let Some(text) = self.instructions.filter(|text| !text.is_empty()) {
            messages.0.insert(0, Message::new(Role::System, text.to_owned()));
        }
        let (tools, tool_names) = toolbox.finish(self.tool_choice.as_ref(), self.parallel_tool_calls != Some(false))?;
        let mut options = self.options;
        if let Some(limit) = self.max_output_tokens {
            options.set_max_tokens(limit.0, "max_output_tokens")?;
        }
        if self.include.is_some_and(|names| names.0.contains(&LOGPROBS)) {
            options.enable_logprobs("include")?;
        }
        if options.top_logprobs.as_ref().is_some_and(|top| top.0 > 0) {
            options.enable_logprobs("top_logprobs")?;
        }
        if let Some(effort) = self.reasoning.and_then(|reasoning| reasoning.effort) {
            options.template.set_effort(effort, "reasoning.effort")?;
        }
        let answer_schema = match self.text.and_then(|text| text.format) {
            Some(format) => format.into_schema(body)?,
            None => None,
        };
        let conversations = vec![PendingMessages { field: "input", read: Box::new(|| Ok(messages)) }];
        let input = ChatInput { id_prefix: "resp", conversations, tools, answer_schema, enables_thinking: None };
        Ok((options, input, tool_names))
    }
}

/// What a response needs to know of its request.
pub struct Settings {
    /// The fields that the response repeats.
    pub repeated: Ordered<&'static str, Box<RawValue>>,
    pub tool_names: ToolNames,
}

impl Settings {
    pub fn new(body: &Value, tool_names: ToolNames) -> Self {
        let declared = body["tools"].as_array().into_iter().flatten();
        let offered: Vec<&Value> = declared.filter(|tool| !is_hosted(tool)).collect();
        let mut repeated = vec![("tools", to_raw_value(&offered).expect("it is JSON"))];
        let defaults = [("tool_choice", json!("auto")), ("parallel_tool_calls", json!(true))];
        let others = [
            "instructions",
            "previous_response_id",
            "max_output_tokens",
            "temperature",
            "top_p",
            "top_logprobs",
            "reasoning",
            "text",
            "metadata",
        ];
        for (name, default) in defaults.into_iter().chain(others.map(|name| (name, Value::Null))) {
            let value = if body[name].is_null() { &default } else { &body[name] };
            repeated.push((name, to_raw_value(value).expect("it is JSON")));
        }
        Self { repeated: Ordered(repeated), tool_names }
    }
}
