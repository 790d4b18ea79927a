//! The items of a request's `input`.

use schemars::JsonSchema;
use serde_json::Value;

use crate::api::options::MAX_ITEMS;
use crate::api::reading::{Field, FromField, Lazy, List, Result, keywords, request_type};
use crate::chat::{EarlierCall, Message, Messages, Role};

#[derive(JsonSchema)]
#[serde(untagged)]
pub enum Input<'a> {
    Text(&'a str),
    Items(List<InputItem<'a>, 0, MAX_ITEMS>),
}

impl<'a> FromField<'a> for Input<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        match field.value {
            Value::String(text) => Ok(Self::Text(text)),
            Value::Array(_) => field.read().map(Self::Items),
            _ => Err(field.must_be("a string or a list of items")),
        }
    }
}

keywords! {
    enum ItemType { Message = "message", Reasoning = "reasoning", Call = "function_call", Output = "function_call_output" } else unsupported
}

#[derive(JsonSchema)]
#[serde(untagged)]
pub enum InputItem<'a> {
    Message(InputMessage<'a>),
    Reasoning(InputReasoning<'a>),
    Call(InputCall<'a>),
    Output(CallOutput<'a>),
}

impl<'a> FromField<'a> for InputItem<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        match field.member("type")? {
            None | Some(ItemType::Message) => field.read().map(Self::Message),
            Some(ItemType::Reasoning) => {
                let has_text =
                    ["content", "summary"].iter().any(|name| field.get(name).is_some_and(|text| !text.is_off()));
                if !has_text {
                    field.refuse_members(["encrypted_content"])?;
                }
                field.read().map(Self::Reasoning)
            }
            Some(ItemType::Call) => field.read().map(Self::Call),
            Some(ItemType::Output) => field.read().map(Self::Output),
        }
    }
}

keywords! {
    enum InputRole { System = "system", Developer = "developer", User = "user", Assistant = "assistant" }
}

request_type! {
    pub struct InputMessage<'a> {
        role: InputRole,
        content: InputText<'a>,
    }
    refuses [
        "tool_calls", "function_call", "tool_call_id", "reasoning_content", "reasoning", "thinking", "name",
    ] with "On this route calls, their outputs and reasoning are items of their own."
}

request_type! {
    pub struct InputReasoning<'a> {
        content: Option<InputText<'a>>,
        /// Used in place of `content` if that is empty.
        summary: Option<InputText<'a>>,
    }
    checks { r#type: ItemType }
}

request_type! {
    pub struct InputCall<'a> {
        call_id: &'a str,
        name: &'a str,
        arguments: Lazy<'a, &'a str>,
    }
    checks { r#type: ItemType }
}

request_type! {
    pub struct CallOutput<'a> {
        call_id: &'a str,
        output: InputText<'a>,
    }
    checks { r#type: ItemType }
}

#[derive(JsonSchema)]
#[serde(untagged)]
enum InputText<'a> {
    Text(&'a str),
    Parts(List<InputPart<'a>, 0, MAX_ITEMS>),
}

impl<'a> FromField<'a> for InputText<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        if field.value.is_array() { field.read().map(Self::Parts) } else { field.read().map(Self::Text) }
    }
}

impl InputText<'_> {
    fn joined(&self) -> String {
        match self {
            Self::Text(text) => (*text).to_owned(),
            Self::Parts(List(parts)) => Vec::from_iter(parts.iter().map(|part| part.text)).join("\n"),
        }
    }
}

keywords! {
    enum InputPartType { Input = "input_text", Output = "output_text", Reasoning = "reasoning_text", Summary = "summary_text", Text = "text" } else unsupported
}

request_type! {
    struct InputPart<'a> {
        text: &'a str,
    }
    checks { r#type: Option<InputPartType> }
}

impl Input<'_> {
    pub fn add_to(&self, messages: &mut Messages) -> Result<()> {
        match self {
            Self::Text(text) => messages.0.push(Message::new(Role::User, (*text).to_owned())),
            Self::Items(List(items)) => items.iter().try_for_each(|item| item.add_to(messages))?,
        }
        Ok(())
    }
}

impl InputItem<'_> {
    fn add_to(&self, messages: &mut Messages) -> Result<()> {
        match self {
            Self::Message(InputMessage { role, content }) => match role {
                InputRole::Assistant => messages.push_assistant_text(&content.joined()),
                InputRole::User => messages.0.push(Message::new(Role::User, content.joined())),
                InputRole::System | InputRole::Developer => {
                    messages.0.push(Message::new(Role::System, content.joined()))
                }
            },
            Self::Reasoning(InputReasoning { content, summary, .. }) => {
                let mut texts = [content, summary].into_iter().flatten().map(InputText::joined);
                messages.push_reasoning(&texts.find(|text| !text.is_empty()).unwrap_or_default());
            }
            Self::Call(InputCall { call_id, name, arguments, .. }) => {
                arguments.get()?;
                let arguments = arguments.field.call_arguments()?;
                messages.push_tool_call(EarlierCall { id: (*call_id).to_owned(), name: (*name).to_owned(), arguments });
            }
            Self::Output(CallOutput { call_id, output, .. }) => messages.push_tool_result(call_id, output.joined()),
        }
        Ok(())
    }
}
