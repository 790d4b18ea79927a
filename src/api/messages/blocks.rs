//! The messages of a request in Anthropic's format, and their content blocks.

use schemars::JsonSchema;
use serde_json::{Map, Value};

use super::tools::Toolbox;
use crate::api::conversation::Effort;
use crate::api::images::Base64ImagePart;
use crate::api::options::{MAX_ITEMS, TextPart};
use crate::api::reading::{Field, FromField, Lazy, List, Result, keywords, request_type};
use crate::chat::{EarlierCall, INVALID_JSON, Message, Messages, Part, Role};

const ERROR_PREFIX: &str = "Error: ";

keywords! {
    enum Speaker { User = "user", Assistant = "assistant", System = "system" }
}

request_type! {
    pub struct Turn<'a> {
        role: Speaker,
        content: Blocks<'a>,
        /// With `next_user_message`, a system message's text is left out once a user's message follows it.
        clear_at: Option<Lazy<'a, ClearAt>>,
        output_config: Option<TurnConfig<'a>>,
    }
    refuses [
        "tool_calls", "function_call", "tool_call_id", "reasoning_content", "reasoning", "thinking", "name",
    ] with "On this route a message has only `role` and `content`, whose blocks carry calls, results and thinking."
}

keywords! {
    enum ClearAt { NextUserMessage = "next_user_message", Never = "never" } else unsupported
}

request_type! {
    struct TurnConfig<'a> {
        /// It replaces the request's `output_config.effort`, and that of any earlier message.
        effort: Option<Effort<'a>>,
    }
    refuses ["format"] with "Use the request's `output_config.format`."
}

#[derive(JsonSchema)]
#[serde(untagged)]
enum Blocks<'a> {
    Text(&'a str),
    Many(List<Lazy<'a, InputBlock<'a>>, 0, MAX_ITEMS>),
}

impl<'a> FromField<'a> for Blocks<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        if field.value.is_array() { field.read().map(Self::Many) } else { field.read().map(Self::Text) }
    }
}

keywords! {
    enum BlockType {
        Text = "text",
        Image = "image",
        Thinking = "thinking",
        ToolUse = "tool_use",
        ToolResult = "tool_result",
        ToolReference = "tool_reference",
        ToolAddition = "tool_addition",
        ToolRemoval = "tool_removal",
    } else unsupported
}

#[derive(JsonSchema)]
#[serde(untagged)]
enum InputBlock<'a> {
    Text(TextBlock<'a>),
    Image(Base64ImagePart),
    Thinking(ThinkingBlock<'a>),
    ToolUse(ToolUse<'a>),
    ToolResult(ToolResult<'a>),
    ToolReference(ToolReference<'a>),
    ToolChange(ToolChange<'a>),
}

impl<'a> FromField<'a> for InputBlock<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        match field.member("type")? {
            BlockType::Text => field.read().map(Self::Text),
            BlockType::Image => field.read().map(Self::Image),
            BlockType::Thinking => field.read().map(Self::Thinking),
            BlockType::ToolUse => field.read().map(Self::ToolUse),
            BlockType::ToolResult => field.read().map(Self::ToolResult),
            BlockType::ToolReference => field.read().map(Self::ToolReference),
            BlockType::ToolAddition | BlockType::ToolRemoval => field.read().map(Self::ToolChange),
        }
    }
}

request_type! {
    struct TextBlock<'a> {
        text: &'a str,
    }
    checks { r#type: BlockType }
}

request_type! {
    struct ThinkingBlock<'a> {
        thinking: &'a str,
    }
    checks { r#type: BlockType }
}

request_type! {
    struct ToolUse<'a> {
        id: &'a str,
        name: &'a str,
        input: Lazy<'a, &'a Map<String, Value>>,
    }
    checks { r#type: BlockType }
}

impl ToolUse<'_> {
    fn arguments(&self) -> Result<Value> {
        let input = self.input.get()?;
        match self.input.field.get(INVALID_JSON) {
            Some(text) if input.len() == 1 && text.value.is_string() => text.call_arguments(),
            _ => Ok(input.clone().into()),
        }
    }
}

request_type! {
    struct ToolResult<'a> {
        tool_use_id: &'a str,
        content: Option<ResultContent<'a>>,
        /// If true, the model is shown `Error: ` before the content.
        is_error: Option<bool>,
    }
    checks { r#type: BlockType }
}

impl ToolResult<'_> {
    fn parts(&self, toolbox: &mut Toolbox) -> Result<Vec<Part>> {
        let mut parts = Vec::new();
        match &self.content {
            None => {}
            Some(ResultContent::Text(text)) => parts.push(Part::Text((*text).to_owned())),
            Some(ResultContent::Parts(List(given))) => {
                for part in given {
                    parts.push(match part {
                        ResultPart::Text(part) => Part::Text(part.text.to_owned()),
                        ResultPart::Image(image) => Part::Image(image.source()),
                        ResultPart::Reference(reference) => {
                            Part::Text(toolbox.set_offered(&reference.tool_name, true)?)
                        }
                    });
                }
            }
        }
        match parts.first_mut() {
            _ if self.is_error != Some(true) => {}
            Some(Part::Text(first)) => first.insert_str(0, ERROR_PREFIX),
            _ => parts.insert(0, Part::Text(ERROR_PREFIX.to_owned())),
        }
        Ok(parts)
    }
}

#[derive(JsonSchema)]
#[serde(untagged)]
enum ResultContent<'a> {
    Text(&'a str),
    Parts(List<ResultPart<'a>, 0, MAX_ITEMS>),
}

impl<'a> FromField<'a> for ResultContent<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        if field.value.is_array() { field.read().map(Self::Parts) } else { field.read().map(Self::Text) }
    }
}

#[derive(JsonSchema)]
#[serde(untagged)]
enum ResultPart<'a> {
    Text(TextPart<'a>),
    Image(Base64ImagePart),
    Reference(ToolReference<'a>),
}

impl<'a> FromField<'a> for ResultPart<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        match field.value["type"].as_str() {
            Some("image") => field.read().map(Self::Image),
            Some("tool_reference") => field.read().map(Self::Reference),
            _ => field.read().map(Self::Text),
        }
    }
}

request_type! {
    /// It loads one of the request's `tools`, which may be deferred.
    struct ToolReference<'a> {
        tool_name: Lazy<'a, &'a str>,
    }
    checks { r#type: BlockType }
}

request_type! {
    /// A `tool_addition` or a `tool_removal`, in a system message.
    struct ToolChange<'a> {
        r#type: BlockType,
        tool: ChangedTool<'a>,
    }
}

keywords! {
    enum ChangedToolType { Reference = "tool_reference" } else unsupported
}

request_type! {
    struct ChangedTool<'a> {
        name: Lazy<'a, &'a str>,
    }
    checks { r#type: ChangedToolType }
}

impl<'a> Turn<'a> {
    pub fn into_effort(self) -> Option<Effort<'a>> {
        self.output_config?.effort
    }

    pub fn is_users(&self) -> bool {
        self.role == Speaker::User
    }

    pub fn is_assistants(&self) -> bool {
        self.role == Speaker::Assistant
    }

    fn add_text(&self, text: &str, messages: &mut Messages) {
        let role = match self.role {
            Speaker::Assistant => return messages.push_assistant_text(text),
            Speaker::User => Role::User,
            Speaker::System => Role::System,
        };
        add_part(role, Part::Text(text.to_owned()), messages);
    }

    /// Returns true if the client asks that the model no longer sees this message's text.
    fn is_cleared(&self, precedes_user: bool) -> Result<bool> {
        let Some(clear_at) = &self.clear_at else { return Ok(false) };
        if self.role != Speaker::System {
            return Err(clear_at.field.invalid("is only for a system message"));
        }
        Ok(clear_at.get()? == ClearAt::NextUserMessage && precedes_user)
    }

    /// Adds the message to the conversation. `precedes_user` says whether any later message is the user's.
    pub fn add_to(&self, messages: &mut Messages, toolbox: &mut Toolbox, precedes_user: bool) -> Result<()> {
        let is_cleared = self.is_cleared(precedes_user)?;
        let show = |text: &str, messages: &mut Messages| {
            if !is_cleared {
                self.add_text(text, messages);
            }
        };
        let blocks = match &self.content {
            Blocks::Text(text) => {
                show(text, messages);
                return Ok(());
            }
            Blocks::Many(List(blocks)) => blocks,
        };
        for block in blocks {
            match (block.get()?, self.role) {
                (InputBlock::Text(TextBlock { text, .. }), _) => show(text, messages),
                (InputBlock::Image(image), Speaker::User) => {
                    add_part(Role::User, Part::Image(image.source()), messages)
                }
                (InputBlock::Thinking(ThinkingBlock { thinking, .. }), Speaker::Assistant) => {
                    messages.push_reasoning(thinking);
                }
                (InputBlock::ToolUse(call), Speaker::Assistant) => {
                    let arguments = call.arguments()?;
                    messages.push_tool_call(EarlierCall {
                        id: call.id.to_owned(),
                        name: call.name.to_owned(),
                        arguments,
                    });
                }
                (InputBlock::ToolResult(result), Speaker::User) => {
                    messages.push_tool_result(result.tool_use_id, result.parts(toolbox)?);
                }
                (InputBlock::ToolReference(reference), Speaker::User | Speaker::System) => {
                    let line = toolbox.set_offered(&reference.tool_name, true)?;
                    show(&line, messages);
                }
                (InputBlock::ToolChange(change), Speaker::System) => {
                    let line = toolbox.set_offered(&change.tool.name, change.r#type == BlockType::ToolAddition)?;
                    show(&line, messages);
                }
                _ => return Err(block.field.invalid("is of a type that this role can't send")),
            }
        }
        Ok(())
    }
}

/// Consecutive parts of one role are merged into one message, because many templates require the roles to alternate.
fn add_part(role: Role, part: Part, messages: &mut Messages) {
    match messages.0.last_mut().filter(|last| last.role == role) {
        Some(last) => last.content.push(part),
        None => messages.0.push(Message::of_parts(role, vec![part])),
    }
}
