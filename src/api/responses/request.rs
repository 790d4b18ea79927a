//! Reads a request in OpenAI's Responses format.

use schemars::JsonSchema;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};

use super::input::Input;
use crate::api::chat::ToolMode;
use crate::api::conversation::{
    ChatInput, ChatOptions, Effort, FunctionName, PendingMessages, check_tools, tool_definition, tool_for_template,
};
use crate::api::error::ApiError;
use crate::api::options::{AnswerSchema, MaxTokens, SchemaValue};
use crate::api::reading::{Declared, Field, FromField, Lazy, List, Result, keywords, request_type};
use crate::api::token_view::Ordered;
use crate::api::unread;
use crate::chat::{Message, Messages, Role, ToolChoice, Tools};

const LOGPROBS: &str = "message.output_text.logprobs";
/// The keys of a tool that are passed to the chat template, under the same names.
const TOOL_KEYS: [&str; 4] = ["name", "description", "parameters", "strict"];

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
        tools: Option<List<Lazy<'a, FunctionTool<'a>>, 0, 512>>,
        tool_choice: Option<FunctionChoice<'a>>,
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

keywords! {
    enum FunctionType { Function = "function" } else unsupported
}

request_type! {
    /// A function tool. Its `description` is also passed to the chat template.
    struct FunctionTool<'a> {
        name: FunctionName<'a>,
        parameters: Option<&'a Map<String, Value>>,
        strict: Option<bool>,
    }
    checks { r#type: FunctionType }
    refuses ["input_schema", "function"] with "On this route a tool has its own `name` and `parameters`."
    refuses ["input_examples", "examples"]
}

#[derive(JsonSchema)]
#[serde(untagged)]
enum FunctionChoice<'a> {
    Mode(ToolMode),
    Named(FunctionTool<'a>),
}

impl<'a> FromField<'a> for FunctionChoice<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        if field.value.is_object() { field.read().map(Self::Named) } else { field.read().map(Self::Mode) }
    }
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
    /// Returns the conversation so far, without the instructions.
    pub(super) fn read_messages(&self, body: &Field) -> Result<Messages> {
        let mut messages = Messages::default();
        if let Some(id) = self.previous_response_id {
            let stored = body.service.responses.get(body.parsing.budget.tenant(), id);
            let earlier = stored.map_err(|error| error.with_param("previous_response_id"))?;
            body.parsing.admit_json("previous_response_id", earlier.conversation.as_bytes())?;
            messages = serde_json::from_str(&earlier.conversation).map_err(ApiError::internal)?;
        } else if self.input.is_none() {
            return Err(body.missing("input"));
        }
        if let Some(input) = &self.input {
            body.hold_copies(&body.value["input"], 3)?;
            input.add_to(&mut messages)?;
        }
        Ok(messages)
    }

    fn read_tools(&self) -> Result<Tools> {
        let mut definitions = Vec::new();
        for tool in self.tools.iter().flat_map(|tools| &tools.0) {
            let FunctionTool { name, parameters, strict, .. } = tool.get()?;
            let for_template = || tool_for_template(&tool.field, &TOOL_KEYS.map(|key| (key, key)));
            definitions.push(tool_definition(&tool.field, name, parameters, strict == Some(true), for_template)?);
        }
        let choice = match &self.tool_choice {
            None => ToolChoice::Auto,
            Some(FunctionChoice::Mode(mode)) => (*mode).into(),
            Some(FunctionChoice::Named(tool)) => ToolChoice::Named(tool.name.0.to_owned()),
        };
        check_tools(definitions, choice, self.parallel_tool_calls != Some(false), "tool_choice.name")
    }

    pub(super) fn into_chat(self, body: &Field, mut messages: Messages) -> Result<(ChatOptions<'a>, ChatInput<'a>)> {
        unread::refuse(body, Self::declares)?;
        // The response repeats some of the request's fields, which takes a copy of them.
        body.hold_copies(body.value, 1)?;
        if let Some(text) = self.instructions.filter(|text| !text.is_empty()) {
            messages.0.insert(0, Message::new(Role::System, text.to_owned()));
        }
        let tools = self.read_tools()?;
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
        Ok((options, ChatInput { id_prefix: "resp", conversations, tools, answer_schema, enables_thinking: None }))
    }
}

pub type Settings = Ordered<&'static str, Box<RawValue>>;

/// Returns the fields of a request that its response repeats.
pub fn settings(body: &Value) -> Settings {
    let defaults = [("tools", json!([])), ("tool_choice", json!("auto")), ("parallel_tool_calls", json!(true))];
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
    let repeated = defaults.into_iter().chain(others.map(|name| (name, Value::Null))).map(|(name, default)| {
        (name, to_raw_value(if body[name].is_null() { &default } else { &body[name] }).expect("it is JSON"))
    });
    Ordered(repeated.collect())
}
