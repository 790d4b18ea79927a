//! A request for a message, and the chat that says the same.

use serde_json::{Map, Value, json};

use super::blocks::Turn;
use crate::server::wire::as_chat::{ChatBody, Conversation, function_tool};
use crate::server::wire::chat::Effort;
use crate::server::wire::generation::GenerationFields;
use crate::server::wire::options::{Content, Delivery, MAX_ITEMS, MaxTokens, SchemaValue, TopLogprobs};
use crate::server::wire::reading::{Count, Field, Lazy, List, Result, ServedModel, Text, keywords, request_type};

/// These would be misread as a chat's.
const OWN_FIELDS: [&str; 4] = ["messages", "system", "tools", "tool_choice"];
const NAMES: [(&str, &str); 3] = [
    (".function.parameters", ".input_schema"),
    (".function", ""),
    ("response_format.json_schema", "output_config.format"),
];

request_type! {
    #[schemars(example = json!({"messages": [{"role": "user", "content": "Name a city."}], "max_tokens": 8}))]
    #[expect(dead_code, reason = "the chat reads the fields that both have")]
    pub struct MessagesRequest<'a> {
        max_tokens: MaxTokens,
        stop_sequences: Option<List<Text<'a, 4096>, 0, 256>>,
        /// If true, each block has its tokens' logprobs, as a chat reports them.
        logprobs: Option<bool>,
        top_logprobs: Option<TopLogprobs>,
    }
    includes { prompt: CountRequest<'a>, generation: GenerationFields<'a>, delivery: Delivery<'a> }
}

request_type! {
    #[schemars(example = json!({"messages": [{"role": "user", "content": "Name a city."}]}))]
    pub struct CountRequest<'a> {
        /// If the last is the assistant's, the reply goes on from it.
        messages: List<Turn<'a>, 1, MAX_ITEMS>,
        system: Option<Content<'a>>,
        thinking: Option<ThinkingOptions>,
        output_config: Option<OutputConfig<'a>>,
        tools: Option<List<Lazy<'a, CustomTool>, 0, 512>>,
        tool_choice: Option<ToolUseChoice<'a>>,
    }
    checks { model: Option<ServedModel>, chat_template_kwargs: Option<&'a Map<String, Value>> }
    refuses ["container", "mcp_servers"]
    refuses ["output_format"] with "Use `output_config.format`."
}

keywords! {
    enum ThinkingType { Enabled = "enabled", Adaptive = "adaptive", Disabled = "disabled" } else unsupported
}

request_type! {
    struct ThinkingOptions {
        r#type: ThinkingType,
        budget_tokens: Option<Count<0, { u32::MAX as usize }>>,
    }
}

request_type! {
    struct OutputConfig<'a> {
        effort: Option<Effort<'a>>,
        format: Option<OutputFormat<'a>>,
    }
}

keywords! {
    enum OutputFormatType { JsonSchema = "json_schema" } else unsupported
}

request_type! {
    struct OutputFormat<'a> {
        schema: Lazy<'a, SchemaValue>,
    }
    checks { r#type: OutputFormatType }
}

keywords! {
    enum CustomType { Custom = "custom" } else unsupported
}

request_type! {
    /// Its `name`, `description`, `input_schema`, `input_examples` and `strict` go to the chat's function.
    struct CustomTool {}
    checks { r#type: Option<CustomType> }
    refuses ["parameters", "function"] with "On this route a tool has its own `name` and `input_schema`."
    refuses ["examples"] with "Use `input_examples`."
}

keywords! {
    enum ToolUseMode { Auto = "auto", Any = "any", Tool = "tool", None = "none" }
}

request_type! {
    struct ToolUseChoice<'a> {
        r#type: ToolUseMode,
        name: Option<&'a str>,
        disable_parallel_tool_use: Option<bool>,
    }
}

impl<'a> CountRequest<'a> {
    pub(super) fn as_chat(&self, body: &Field<'a>) -> Result<ChatBody<'a>> {
        let (mut chat, mut conversation) =
            (ChatBody::new::<MessagesRequest>(body.clone(), &OWN_FIELDS, &NAMES)?, Conversation::default());
        if let Some(text) = self.system.as_ref().map(|text| text.joined("\n")).filter(|text| !text.is_empty()) {
            conversation.say("system", &text);
        }
        self.messages.0.iter().try_for_each(|turn| turn.add_to(&mut conversation))?;
        chat.set("messages", conversation.0, "messages")?;
        let continues = self.messages.0.last().is_some_and(Turn::is_assistants);
        chat.set("continue_final_message", continues.then_some(true), "messages")?;
        if let Some(ThinkingOptions { r#type: kind, budget_tokens }) = &self.thinking {
            chat.set_variable("enable_thinking", *kind != ThinkingType::Disabled);
            // A template may ignore the variable.
            let budget =
                if *kind == ThinkingType::Disabled { Some(0) } else { budget_tokens.as_ref().map(|budget| budget.0) };
            chat.set("thinking_token_budget", budget, "thinking")?;
        }
        if let Some(OutputConfig { effort, format }) = &self.output_config {
            chat.set("reasoning_effort", effort.as_ref().map(|effort| effort.0), "output_config.effort")?;
            if let Some(format) = format {
                chat.set_schema(format.schema.field.value, "output_config.format")?;
            }
        }
        let keys = [
            ("name", "name"),
            ("description", "description"),
            ("input_schema", "parameters"),
            ("input_examples", "examples"),
            ("strict", "strict"),
        ];
        let tools = self
            .tools
            .iter()
            .flat_map(|tools| &tools.0)
            .map(|tool| tool.get().map(|_| function_tool(&tool.field, &keys)));
        chat.set("tools", tools.collect::<Result<Value>>()?, "tools")?;
        if let Some(ToolUseChoice { r#type: mode, name, disable_parallel_tool_use }) = self.tool_choice {
            chat.set("parallel_tool_calls", disable_parallel_tool_use.map(|is_single| !is_single), "tool_choice")?;
            let choice = match mode {
                ToolUseMode::Auto => json!("auto"),
                ToolUseMode::Any => json!("required"),
                ToolUseMode::Tool => json!({"function": {"name": name}}),
                ToolUseMode::None => json!("none"),
            };
            chat.set("tool_choice", choice, "tool_choice")?;
        }
        Ok(chat)
    }
}

impl<'a> MessagesRequest<'a> {
    pub(super) fn as_chat(&self, body: &Field<'a>) -> Result<ChatBody<'a>> {
        let mut chat = self.prompt.as_chat(body)?;
        let stop = self.stop_sequences.as_ref().map(|texts| Value::from_iter(texts.0.iter().map(|text| text.0)));
        chat.set("stop", stop, "stop_sequences")?;
        chat.set("max_completion_tokens", self.max_tokens.0, "max_tokens")?;
        Ok(chat)
    }
}
