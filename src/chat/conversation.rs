//! The typed form into which every chat-like wire format is read.

use std::sync::Arc;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::images::{ChatImages, Part};
use super::template_input::TemplateInput;
use super::tools::Tools;

/// Templates read an earlier message's reasoning under one of these names.
pub const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Role {
    System,
    User,
    Assistant,
    Tool,
    /// A role that only the model's template knows.
    Custom(String),
}

impl Role {
    pub fn name(&self) -> &str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
            Self::Custom(name) => name,
        }
    }
}

/// A tool call in the conversation's history.
#[derive(Serialize, Deserialize)]
pub struct EarlierCall {
    pub id: String,
    pub name: String,
    pub arguments: Value,
}

impl EarlierCall {
    /// Parses the text of a call's arguments. Text that isn't valid JSON is kept as a string, because a client may send
    /// back a malformed call that another model wrote.
    pub fn parse_arguments(text: &str) -> Value {
        if text.trim().is_empty() {
            return json!({});
        }
        // The text is validated first without building any values, so invalid JSON takes no memory.
        let is_json = serde_json::from_str::<IgnoredAny>(text).is_ok();
        if !is_json {
            return text.into();
        }
        serde_json::from_str(text).unwrap_or_else(|_| text.into())
    }

    fn into_json(self) -> Value {
        let mut call = json!({"id": self.id, "type": "function", "function": {"name": self.name}});
        call["function"]["arguments"] = self.arguments;
        call
    }
}

#[derive(Serialize, Deserialize)]
pub struct Message {
    pub role: Role,
    pub content: Vec<Part>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reasoning: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tool_calls: Vec<EarlierCall>,
    /// The call that a tool's message answers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tool_call_id: Option<String>,
    /// The JSON members that the client sent, in their original order. A template may read any of them, such as `name`,
    /// or print the whole message. The typed fields above overwrite the members with the same names.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub members: Map<String, Value>,
}

impl Message {
    pub fn new(role: Role, text: String) -> Self {
        Self::of_parts(role, vec![Part::Text(text)])
    }

    pub fn of_parts(role: Role, content: Vec<Part>) -> Self {
        Self { role, content, reasoning: None, tool_calls: Vec::new(), tool_call_id: None, members: Map::new() }
    }

    /// Returns the parts that are text, joined by newlines.
    pub fn text(&self) -> String {
        Vec::from_iter(self.content.iter().filter_map(Part::as_text)).join("\n")
    }

    /// Continues the last part, unless that is an image.
    pub fn push_text(&mut self, text: &str) {
        match self.content.last_mut() {
            Some(Part::Text(earlier)) => earlier.push_str(text),
            _ if text.is_empty() => {}
            _ => self.content.push(Part::Text(text.to_owned())),
        }
    }

    /// Converts the message into the JSON that templates take. The order of its keys must not change, because it shows
    /// in the prompt if a template prints the whole message.
    fn into_json(self, images: &mut ChatImages) -> Value {
        let content = if self.content.iter().any(|part| part.as_text().is_none()) {
            images.join(self.content).into()
        } else if self.content.is_empty() && !self.tool_calls.is_empty() {
            // Some templates tell a call without any text by its null content.
            Value::Null
        } else {
            self.text().into()
        };
        let mut json = self.members;
        json.insert("role".to_owned(), self.role.name().into());
        if let Some(id) = self.tool_call_id {
            json.insert("tool_call_id".to_owned(), id.into());
        }
        json.insert("content".to_owned(), content);
        if self.reasoning.is_some() && !REASONING_KEYS.iter().any(|key| json.contains_key(*key)) {
            json.insert("reasoning_content".to_owned(), Value::Null);
        }
        if let Some(reasoning) = self.reasoning.map(Value::from) {
            if !json.contains_key("thinking") {
                json.shift_insert(0, "thinking".to_owned(), reasoning.clone());
            }
            json.entry("reasoning").or_insert_with(|| reasoning.clone());
            json.insert("reasoning_content".to_owned(), reasoning);
        }
        if !self.tool_calls.is_empty() {
            json.insert("tool_calls".to_owned(), self.tool_calls.into_iter().map(EarlierCall::into_json).collect());
        }
        json.into()
    }
}

/// A list of messages. Its `push_*` methods are for the formats that send an assistant's text, reasoning and tool calls
/// as separate items, and merge those items into one message.
#[derive(Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Messages(pub Vec<Message>);

impl Messages {
    /// Returns the last message if it is the assistant's, and otherwise appends an empty assistant message.
    fn assistant_message(&mut self) -> &mut Message {
        if self.0.last().is_none_or(|last| last.role != Role::Assistant) {
            self.0.push(Message::of_parts(Role::Assistant, Vec::new()));
        }
        self.0.last_mut().expect("it was just added")
    }

    pub fn push_assistant_text(&mut self, text: &str) {
        self.assistant_message().push_text(text);
    }

    pub fn push_reasoning(&mut self, text: &str) {
        if !text.is_empty() {
            self.assistant_message().reasoning.get_or_insert_default().push_str(text);
        }
    }

    pub fn push_tool_call(&mut self, call: EarlierCall) {
        self.assistant_message().tool_calls.push(call);
    }

    pub fn push_tool_result(&mut self, call_id: &str, content: Vec<Part>) {
        self.0.push(Message { tool_call_id: Some(call_id.to_owned()), ..Message::of_parts(Role::Tool, content) });
    }
}

/// Says what follows the last message in the prompt.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    /// The template closes the message, and opens one for the assistant.
    GenerationPrompt,
    /// The template closes the message.
    Closed,
    /// The message stays open, and the model continues it.
    Continued,
}

pub struct Conversation {
    pub messages: Messages,
    pub tools: Arc<Tools>,
    pub ending: Ending,
    /// The reasoning effort that the request asks for, which the template may not know.
    pub effort: Option<String>,
    /// Further variables for the template.
    pub variables: Map<String, Value>,
}

impl Conversation {
    /// `time` is the current time that the template sees, in Unix seconds.
    pub fn into_template_input(self, time: i64) -> (TemplateInput, ChatImages) {
        let mut images = ChatImages::default();
        let input = TemplateInput {
            messages: self.messages.0.into_iter().map(|message| message.into_json(&mut images)).collect(),
            add_generation_prompt: self.ending == Ending::GenerationPrompt,
            continue_final_message: self.ending == Ending::Continued,
            variables: self.variables,
            time: Some(time),
        };
        (input, images)
    }
}
