//! A request's messages and their blocks.

use schemars::JsonSchema;
use serde_json::{Map, Value};

use crate::server::wire::as_chat::Conversation;
use crate::server::wire::options::{Content, MAX_ITEMS};
use crate::server::wire::reading::{Field, FromField, Lazy, List, Result, keywords, request_type};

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

    /// Texts in a row are one message, since many templates demand that the roles alternate.
    fn add_text(&self, text: &str, conversation: &mut Conversation) {
        let role = match self.role {
            Speaker::Assistant => return conversation.answer(text),
            Speaker::User => "user",
            Speaker::System => "system",
        };
        match conversation.0.last_mut().filter(|last| last["role"] == role).map(|last| &mut last["content"]) {
            Some(Value::String(earlier)) => earlier.extend(["\n", text]),
            _ => conversation.say(role, text),
        }
    }

    pub fn add_to(&self, conversation: &mut Conversation) -> Result<()> {
        let blocks = match &self.content {
            Blocks::Text(text) => {
                self.add_text(text, conversation);
                return Ok(());
            }
            Blocks::Many(List(blocks)) => blocks,
        };
        for block in blocks {
            match (block.get()?, self.role) {
                (InputBlock::Text(TextBlock { text, .. }), _) => self.add_text(text, conversation),
                (InputBlock::Thinking(ThinkingBlock { thinking, .. }), Speaker::Assistant) => {
                    conversation.reason(thinking)
                }
                (InputBlock::ToolUse(ToolUse { id, name, input, .. }), Speaker::Assistant) => {
                    conversation.call(id, name, input.clone().into())
                }
                (InputBlock::ToolResult(ToolResult { tool_use_id, content, is_error, .. }), Speaker::User) => {
                    let text = content.map(|content| content.joined("\n")).unwrap_or_default();
                    conversation
                        .result(tool_use_id, &[if is_error == Some(true) { "Error: " } else { "" }, &text].concat());
                }
                _ => return Err(block.field.invalid("is of a type that this role can't send")),
            }
        }
        Ok(())
    }
}
