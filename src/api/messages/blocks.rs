//! The messages of a request in Anthropic's format, and their content blocks.

use schemars::JsonSchema;
use serde_json::{Map, Value};

use crate::api::options::{Content, MAX_ITEMS};
use crate::api::reading::{Field, FromField, Lazy, List, Result, keywords, request_type};
use crate::chat::{EarlierCall, Message, Messages, Part, Role};

keywords! {
    enum Speaker { User = "user", Assistant = "assistant", System = "system" }
}

request_type! {
    pub struct Turn<'a> {
        role: Speaker,
        content: Blocks<'a>,
    }
    refuses [
        "tool_calls", "function_call", "tool_call_id", "reasoning_content", "reasoning", "thinking", "name",
    ] with "On this route a message has only `role` and `content`, whose blocks carry calls, results and thinking."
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
    enum BlockType { Text = "text", Thinking = "thinking", ToolUse = "tool_use", ToolResult = "tool_result" } else unsupported
}

#[derive(JsonSchema)]
#[serde(untagged)]
enum InputBlock<'a> {
    Text(TextBlock<'a>),
    Thinking(ThinkingBlock<'a>),
    ToolUse(ToolUse<'a>),
    ToolResult(ToolResult<'a>),
}

impl<'a> FromField<'a> for InputBlock<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        match field.member("type")? {
            BlockType::Text => field.read().map(Self::Text),
            BlockType::Thinking => field.read().map(Self::Thinking),
            BlockType::ToolUse => field.read().map(Self::ToolUse),
            BlockType::ToolResult => field.read().map(Self::ToolResult),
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
        input: &'a Map<String, Value>,
    }
    checks { r#type: BlockType }
}

request_type! {
    struct ToolResult<'a> {
        tool_use_id: &'a str,
        content: Option<Content<'a>>,
        /// If true, the model is shown `Error: ` before the content.
        is_error: Option<bool>,
    }
    checks { r#type: BlockType }
}

impl Turn<'_> {
    pub fn is_assistants(&self) -> bool {
        self.role == Speaker::Assistant
    }

    /// Adds a text block. Consecutive texts of one role are merged into one message, because many templates require the
    /// roles to alternate.
    fn add_text(&self, text: &str, messages: &mut Messages) {
        let role = match self.role {
            Speaker::Assistant => return messages.push_assistant_text(text),
            Speaker::User => Role::User,
            Speaker::System => Role::System,
        };
        match messages.0.last_mut().filter(|last| last.role == role) {
            Some(last) => last.content.push(Part::Text(text.to_owned())),
            None => messages.0.push(Message::new(role, text.to_owned())),
        }
    }

    pub fn add_to(&self, messages: &mut Messages) -> Result<()> {
        let blocks = match &self.content {
            Blocks::Text(text) => {
                self.add_text(text, messages);
                return Ok(());
            }
            Blocks::Many(List(blocks)) => blocks,
        };
        for block in blocks {
            match (block.get()?, self.role) {
                (InputBlock::Text(TextBlock { text, .. }), _) => self.add_text(text, messages),
                (InputBlock::Thinking(ThinkingBlock { thinking, .. }), Speaker::Assistant) => {
                    messages.push_reasoning(thinking);
                }
                (InputBlock::ToolUse(ToolUse { id, name, input, .. }), Speaker::Assistant) => {
                    let arguments = input.clone().into();
                    messages.push_tool_call(EarlierCall { id: id.to_owned(), name: name.to_owned(), arguments });
                }
                (InputBlock::ToolResult(ToolResult { tool_use_id, content, is_error, .. }), Speaker::User) => {
                    let prefix = if is_error == Some(true) { "Error: " } else { "" };
                    let text = content.map(|content| content.joined("\n")).unwrap_or_default();
                    messages.push_tool_result(tool_use_id, format!("{prefix}{text}"));
                }
                _ => return Err(block.field.invalid("is of a type that this role can't send")),
            }
        }
        Ok(())
    }
}
