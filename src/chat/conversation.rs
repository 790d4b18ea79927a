//! The typed form into which every chat-like wire format is read.

use std::sync::Arc;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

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

#[derive(Serialize, Deserialize)]
pub enum Part {
    Text(String),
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
        Self {
            role,
            content: vec![Part::Text(text)],
            reasoning: None,
            tool_calls: Vec::new(),
            tool_call_id: None,
            members: Map::new(),
        }
    }

    /// Returns the parts, joined by newlines.
    pub fn text(&self) -> String {
        let texts: Vec<&str> = self.content.iter().map(|Part::Text(text)| text.as_str()).collect();
        texts.join("\n")
    }

    /// Converts the message into the JSON that templates take. The order of its keys must not change, because it shows
    /// in the prompt if a template prints the whole message.
    fn into_json(self) -> Value {
        // Some templates tell a call without any text by its null content.
        let content =
            if self.content.is_empty() && !self.tool_calls.is_empty() { Value::Null } else { self.text().into() };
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
            self.0.push(Message { content: Vec::new(), ..Message::new(Role::Assistant, String::new()) });
        }
        self.0.last_mut().expect("it was just added")
    }

    pub fn push_assistant_text(&mut self, text: &str) {
        let content = &mut self.assistant_message().content;
        match content.last_mut() {
            Some(Part::Text(earlier)) => earlier.push_str(text),
            None if text.is_empty() => {}
            None => content.push(Part::Text(text.to_owned())),
        }
    }

    pub fn push_reasoning(&mut self, text: &str) {
        if !text.is_empty() {
            self.assistant_message().reasoning.get_or_insert_default().push_str(text);
        }
    }

    pub fn push_tool_call(&mut self, call: EarlierCall) {
        self.assistant_message().tool_calls.push(call);
    }

    pub fn push_tool_result(&mut self, call_id: &str, text: String) {
        self.0.push(Message { tool_call_id: Some(call_id.to_owned()), ..Message::new(Role::Tool, text) });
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
    pub fn into_template_input(self, time: i64) -> TemplateInput {
        TemplateInput {
            messages: self.messages.0.into_iter().map(Message::into_json).collect(),
            add_generation_prompt: self.ending == Ending::GenerationPrompt,
            continue_final_message: self.ending == Ending::Continued,
            variables: self.variables,
            time: Some(time),
        }
    }
}
