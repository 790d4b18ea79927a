//! Reads a chat's `messages`.

use schemars::JsonSchema;
use serde_json::{Map, Value, json};

use super::tools::ToolType;
use crate::api::conversation::check_size;
use crate::api::images::ImageUrlPart;
use crate::api::options::{MAX_ITEMS, TextPart};
use crate::api::reading::{Field, FromField, Lazy, List, Result, Text, request_type};
use crate::chat::{self, Messages, Part, REASONING_KEYS, Role};

pub type MessageList<'a> = Lazy<'a, List<Lazy<'a, Message<'a>>, 1, MAX_ITEMS>>;

request_type! {
    /// Other fields, such as `name`, are passed to the chat template.
    pub struct Message<'a> {
        /// One of `system`, `developer`, `user`, `assistant` and `tool`, or any other that the chat template takes.
        role: Text<'a, 256>,
        /// The message's text, or its texts and images. Only an assistant's message may leave it out.
        content: Option<MessageContent<'a>>,
        tool_calls: Option<List<EarlierCall<'a>, 0, MAX_ITEMS>>,
    }
    refuses ["images"] with "Send each image as an `image_url` part of `content`."
}

#[derive(JsonSchema)]
#[serde(untagged)]
enum MessageContent<'a> {
    Text(&'a str),
    Parts(List<MessagePart<'a>, 0, MAX_ITEMS>),
}

impl<'a> FromField<'a> for MessageContent<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        match field.value {
            Value::String(text) => Ok(Self::Text(text)),
            Value::Array(_) => field.read().map(Self::Parts),
            _ => Err(field.must_be("a string or a list of parts")),
        }
    }
}

impl MessageContent<'_> {
    fn into_parts(self) -> Vec<Part> {
        let to_part = |part: &MessagePart| match part {
            MessagePart::Text(part) => Part::Text(part.text.to_owned()),
            MessagePart::Image(part) => Part::Image(part.source()),
        };
        match self {
            Self::Text(text) => vec![Part::Text(text.to_owned())],
            Self::Parts(List(parts)) => parts.iter().map(to_part).collect(),
        }
    }
}

#[derive(JsonSchema)]
#[serde(untagged)]
enum MessagePart<'a> {
    Text(TextPart<'a>),
    Image(ImageUrlPart),
}

impl<'a> FromField<'a> for MessagePart<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        if field.value["type"] == "image_url" { field.read().map(Self::Image) } else { field.read().map(Self::Text) }
    }
}

request_type! {
    struct EarlierCall<'a> {
        id: Option<&'a str>,
        function: CalledFunction<'a>,
    }
    checks { r#type: Option<ToolType> }
}

request_type! {
    struct CalledFunction<'a> {
        name: &'a str,
        /// The call's arguments, as a JSON object or as its text.
        arguments: Option<Field<'a>>,
    }
}

pub fn read_messages(list: &MessageList) -> Result<Messages> {
    check_size(&list.field)?;
    let messages = list.get()?.0.iter().map(read_message).collect::<Result<_>>()?;
    Ok(Messages(messages))
}

fn read_message<'a>(lazy: &Lazy<'a, Message<'a>>) -> Result<chat::Message> {
    let Message { role, content, tool_calls } = lazy.get()?;
    let role = match role.0 {
        "system" | "developer" => Role::System,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        "tool" => Role::Tool,
        custom => Role::Custom(custom.to_owned()),
    };
    if content.is_none() && role != Role::Assistant {
        return Err(lazy.field.missing("content"));
    }
    lazy.field.hold_copies(lazy.field.value, 3)?;
    let sent = lazy.field.object()?;
    let mut members = Map::new();
    for (key, value) in sent.iter().filter(|(key, value)| !value.is_null() && *key != "tool_calls") {
        // The content is stored in `Message::content`. A null placeholder here preserves the order of the keys.
        members.insert(key.clone(), if key == "content" { Value::Null } else { value.clone() });
    }
    let text_at = |key: &str| sent.get(key)?.as_str().map(str::to_owned);
    let calls = tool_calls.iter().flat_map(|calls| &calls.0);
    Ok(chat::Message {
        role,
        content: content.map(MessageContent::into_parts).unwrap_or_default(),
        reasoning: REASONING_KEYS.into_iter().find_map(text_at),
        tool_calls: calls.map(read_call).collect::<Result<_>>()?,
        tool_call_id: text_at("tool_call_id"),
        members,
    })
}

fn read_call(call: &EarlierCall) -> Result<chat::EarlierCall> {
    let arguments = match &call.function.arguments {
        Some(field) => field.call_arguments()?,
        None => json!({}),
    };
    Ok(chat::EarlierCall { id: call.id.unwrap_or_default().to_owned(), name: call.function.name.to_owned(), arguments })
}
