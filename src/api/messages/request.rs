//! Reads a request in Anthropic's Messages format.

use serde_json::json;

use super::blocks::Turn;
use super::system::system_prompt;
use super::tools::{CustomTool, Toolbox};
use crate::api::conversation::{ChatInput, ChatOptions, Effort, PendingMessages};
use crate::api::options::{AnswerSchema, Content, MAX_ITEMS, MaxTokens, SchemaValue, StopString, check_agrees};
use crate::api::reading::{Count, Declared, Field, Integer, Lazy, List, Result, keywords, request_type};
use crate::api::unread;
use crate::chat::{Message, Messages, Role, ToolChoice, Tools};

request_type! {
    #[schemars(example = json!({"messages": [{"role": "user", "content": "Name a city."}], "max_tokens": 8}))]
    pub struct MessagesRequest<'a> {
        max_tokens: MaxTokens,
        stop_sequences: Option<List<StopString<'a>, 0, 256>>,
    }
    includes { prompt: CountRequest<'a> }
}

request_type! {
    #[schemars(example = json!({"messages": [{"role": "user", "content": "Name a city."}]}))]
    pub struct CountRequest<'a> {
        /// If the last message is the assistant's, the reply continues it.
        messages: List<Turn<'a>, 1, MAX_ITEMS>,
        /// A billing header at the start of a block is left out of the prompt.
        system: Option<Content<'a>>,
        thinking: Option<ThinkingOptions>,
        output_config: Option<OutputConfig<'a>>,
        tools: Option<List<Lazy<'a, CustomTool<'a>>, 0, 512>>,
        tool_choice: Option<ToolUseChoice<'a>>,
        parallel_tool_calls: Option<bool>,
    }
    includes { options: ChatOptions<'a> }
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
    fn read_messages(&self, body: &Field, toolbox: &mut Toolbox) -> Result<Messages> {
        body.hold_copies(&body.value["system"], 3)?;
        body.hold_copies(&body.value["messages"], 3)?;
        let mut messages = Messages::default();
        if let Some(text) = self.system.as_ref().map(system_prompt).filter(|text| !text.is_empty()) {
            messages.0.push(Message::new(Role::System, text));
        }
        let last_user_turn = self.messages.0.iter().rposition(Turn::is_users);
        for (index, turn) in self.messages.0.iter().enumerate() {
            let precedes_user = last_user_turn.is_some_and(|last| index < last);
            turn.add_to(&mut messages, toolbox, precedes_user)?;
        }
        Ok(messages)
    }

    fn choose_tools(&self, body: &Field, toolbox: Toolbox) -> Result<Tools> {
        let mut is_parallel = self.parallel_tool_calls;
        let mut choice = ToolChoice::Auto;
        if let Some(ToolUseChoice { r#type: mode, name, disable_parallel_tool_use }) = self.tool_choice {
            if let Some(is_single) = disable_parallel_tool_use {
                check_agrees("parallel_tool_calls", is_parallel.replace(!is_single), "tool_choice", !is_single)?;
            }
            choice = match mode {
                ToolUseMode::Auto => ToolChoice::Auto,
                ToolUseMode::Any => ToolChoice::Required,
                ToolUseMode::Tool => {
                    ToolChoice::Named(name.ok_or_else(|| body.missing("tool_choice.name"))?.to_owned())
                }
                ToolUseMode::None => ToolChoice::None,
            };
        }
        toolbox.finish(choice, is_parallel != Some(false))
    }

    pub(super) fn into_chat(self, body: &Field) -> Result<(ChatOptions<'a>, ChatInput<'a>)> {
        unread::refuse(body, MessagesRequest::declares)?;
        let mut toolbox = Toolbox::default();
        for tool in self.tools.iter().flat_map(|tools| &tools.0) {
            toolbox.declare(tool)?;
        }
        let messages = self.read_messages(body, &mut toolbox)?;
        let tools = self.choose_tools(body, toolbox)?;
        let mut options = self.options;
        if self.messages.0.last().is_some_and(Turn::is_assistants) {
            options.template.continue_last_message("messages")?;
        }
        let enables_thinking = self.thinking.as_ref().map(|thinking| thinking.r#type != ThinkingType::Disabled);
        // A template may ignore `enable_thinking`, so disabling thinking also sets the thinking budget to 0.
        let budget = match self.thinking {
            Some(ThinkingOptions { r#type: ThinkingType::Disabled, .. }) => Some(0),
            thinking => thinking.and_then(|thinking| thinking.budget_tokens).map(|budget| budget.0 as i128),
        };
        if let Some(budget) = budget {
            let given = options.generation.thinking_token_budget.replace(Integer(budget));
            check_agrees("thinking_token_budget", given.map(|given| given.0), "thinking", budget)?;
        }
        // A template takes one effort for the whole conversation, so the latest one applies.
        let mut effort = self.messages.0.into_iter().rev().find_map(Turn::into_effort);
        let mut answer_schema = None;
        if let Some(OutputConfig { effort: first_effort, format }) = self.output_config {
            effort = effort.or(first_effort);
            if let Some(OutputFormat { schema, .. }) = format {
                answer_schema = Some(AnswerSchema { field: schema.field.path().to_owned(), schema: schema.get()? });
            }
        }
        if let Some(effort) = effort {
            options.template.set_effort(effort, "output_config.effort")?;
        }
        let conversations = vec![PendingMessages { field: "messages", read: Box::new(|| Ok(messages)) }];
        Ok((options, ChatInput { id_prefix: "msg", conversations, tools, answer_schema, enables_thinking }))
    }
}

impl<'a> MessagesRequest<'a> {
    pub(super) fn into_chat(self, body: &Field) -> Result<(ChatOptions<'a>, ChatInput<'a>)> {
        let (mut options, input) = self.prompt.into_chat(body)?;
        options.set_max_tokens(self.max_tokens.0, "max_tokens")?;
        if let Some(texts) = self.stop_sequences {
            options.generation.stopping.set_stop(texts, "stop_sequences")?;
        }
        Ok((options, input))
    }
}
