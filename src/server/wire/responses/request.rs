//! A request for a response, and the chat that says the same.

use schemars::JsonSchema;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};

use super::input::Input;
use crate::server::wire::as_chat::{ChatBody, Conversation, function_tool};
use crate::server::wire::chat::Effort;
use crate::server::wire::error::ApiError;
use crate::server::wire::generation::GenerationFields;
use crate::server::wire::options::{Delivery, MaxTokens, SchemaValue, TopLogprobs};
use crate::server::wire::reading::{Field, FromField, Lazy, List, Result, ServedModel, keywords, request_type};
use crate::server::wire::token_view::Ordered;

const LOGPROBS: &str = "message.output_text.logprobs";
/// These would be misread as a chat's.
const OWN_FIELDS: [&str; 6] = ["input", "instructions", "messages", "text", "tools", "tool_choice"];
const NAMES: [(&str, &str); 4] = [
    ("messages", "input"),
    (".function", ""),
    ("response_format.json_schema", "text.format"),
    ("response_format", "text.format"),
];

request_type! {
    #[schemars(example = json!({"input": "Name a city.", "max_output_tokens": 8, "include": [LOGPROBS]}))]
    #[expect(dead_code, reason = "the chat reads the fields that both have")]
    pub struct ResponsesRequest<'a> {
        input: Option<Input<'a>>,
        /// A system message, for this request only.
        instructions: Option<&'a str>,
        /// The conversation goes on from this stored response.
        previous_response_id: Option<&'a str>,
        /// Unless it is false, the response is stored.
        pub store: Option<bool>,
        max_output_tokens: Option<MaxTokens>,
        /// With `message.output_text.logprobs`, the reply has logprobs.
        include: Option<List<&'a str, 0, 64>>,
        /// The number of alternatives for each token. Any number above 0 turns logprobs on.
        top_logprobs: Option<TopLogprobs>,
        reasoning: Option<ReasoningOptions<'a>>,
        text: Option<TextOptions<'a>>,
        tools: Option<List<Lazy<'a, FunctionTool<'a>>, 0, 512>>,
        tool_choice: Option<FunctionChoice<'a>>,
        parallel_tool_calls: Option<bool>,
        /// The server never drops input, so with `auto` too, a conversation that is too long is refused.
        pub truncation: Option<Truncation>,
        chat_template_kwargs: Option<&'a Map<String, Value>>,
    }
    includes { generation: GenerationFields<'a>, delivery: Delivery<'a> }
    checks { model: Option<ServedModel> }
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
    /// Its `description`, `parameters` and `strict` are those of a chat's function.
    struct FunctionTool<'a> {
        name: &'a str,
    }
    checks { r#type: FunctionType }
    refuses ["input_schema", "function"] with "On this route a tool has its own `name` and `parameters`."
    refuses ["input_examples", "examples"]
}

#[derive(JsonSchema)]
#[serde(untagged)]
enum FunctionChoice<'a> {
    Mode(&'a str),
    Named(FunctionTool<'a>),
}

impl<'a> FromField<'a> for FunctionChoice<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        if field.value.is_object() { field.read().map(Self::Named) } else { field.read().map(Self::Mode) }
    }
}

impl<'a> ResponsesRequest<'a> {
    /// Returns the conversation so far, without the instructions.
    pub(super) fn conversation(&self, body: &Field) -> Result<Conversation> {
        let mut conversation = Conversation::default();
        if let Some(id) = self.previous_response_id {
            let earlier = body
                .service
                .responses
                .get(body.parsing.budget.tenant(), id)
                .map_err(|error| error.with_param("previous_response_id"))?;
            body.parsing.admit_json("previous_response_id", earlier.conversation.as_bytes())?;
            conversation.0 = serde_json::from_str(&earlier.conversation).map_err(ApiError::internal)?;
        } else if self.input.is_none() {
            return Err(body.missing("input"));
        }
        body.hold_copies(&body.value["input"], 2)?;
        self.input.iter().for_each(|input| input.add_to(&mut conversation));
        Ok(conversation)
    }

    pub(super) fn as_chat(&self, body: &Field<'a>, Conversation(mut messages): Conversation) -> Result<ChatBody<'a>> {
        let mut chat = ChatBody::new::<Self>(body.clone(), &OWN_FIELDS, &NAMES)?;
        if let Some(text) = self.instructions.filter(|text| !text.is_empty()) {
            messages.insert(0, json!({"role": "system", "content": text}));
        }
        chat.set("messages", messages, "input")?;
        for name in ["max_tokens", "max_completion_tokens"] {
            chat.set(name, self.max_output_tokens.as_ref().map(|limit| limit.0), "max_output_tokens")?;
        }
        let is_included = self.include.as_ref().is_some_and(|names| names.0.contains(&LOGPROBS));
        chat.set("logprobs", is_included.then_some(true), "include")?;
        let has_alternatives = self.top_logprobs.as_ref().is_some_and(|top| top.0 > 0);
        chat.set("logprobs", has_alternatives.then_some(true), "top_logprobs")?;
        let effort = self.reasoning.as_ref().and_then(|options| Some(options.effort.as_ref()?.0));
        chat.set("reasoning_effort", effort, "reasoning.effort")?;
        if let Some(TextFormat { r#type: kind, schema }) = self.text.as_ref().and_then(|text| text.format.as_ref()) {
            match (kind, schema) {
                (TextFormatType::Text, None) => {}
                (TextFormatType::Text, Some(schema)) => return Err(schema.field.unread()),
                (TextFormatType::JsonSchema, None) => return Err(body.missing("text.format.schema")),
                (TextFormatType::JsonObject, None) => {
                    chat.set("response_format", json!({"type": "json_object"}), "text.format")?
                }
                (_, Some(schema)) => chat.set_schema(schema.field.value, "text.format")?,
            }
        }
        let keys = ["name", "description", "parameters", "strict"].map(|key| (key, key));
        let tools = self
            .tools
            .iter()
            .flat_map(|tools| &tools.0)
            .map(|tool| tool.get().map(|_| function_tool(&tool.field, &keys)));
        chat.set("tools", tools.collect::<Result<Value>>()?, "tools")?;
        let choice = self.tool_choice.as_ref().map(|choice| match choice {
            FunctionChoice::Mode(mode) => json!(mode),
            FunctionChoice::Named(FunctionTool { name, .. }) => json!({"function": {"name": name}}),
        });
        chat.set("tool_choice", choice, "tool_choice")?;
        Ok(chat)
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
