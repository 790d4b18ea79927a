//! Reads the texts and items of OpenAI's format as text, in which an image is a number.
//!
//! The items are what the questions are about, and not the judge's own chat. They therefore become a transcript inside
//! the prompt, so a system message among them gets no authority over the judge.

use std::borrow::Cow;
use std::sync::Arc;

use schemars::JsonSchema;
use serde_json::{Value, json};

use super::wording::image_name;
use crate::api::images::InputImagePart;
use crate::api::options::MAX_ITEMS;
use crate::api::reading::{Field, FromField, List, Result, keywords, request_type};
use crate::chat::ImageSource;

/// Reading a text appends its images to such a list.
pub type Images = Vec<Arc<ImageSource>>;

#[derive(JsonSchema)]
#[serde(untagged)]
pub enum DecisionInput<'a> {
    Text(&'a str),
    Items(List<DecisionItem<'a>, 1, MAX_ITEMS>),
}

impl<'a> FromField<'a> for DecisionInput<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        match field.value {
            Value::String(text) => Ok(Self::Text(text)),
            Value::Array(_) => {
                // An item is copied as its joined parts, as a JSON object, and into the growing transcript.
                field.hold_copies(field.value, 4)?;
                field.read().map(Self::Items)
            }
            _ => Err(field.must_be("a string or a list of items")),
        }
    }
}

impl<'a> DecisionInput<'a> {
    /// A single user message stands for its text. Any other list becomes one line of JSON for each item.
    pub fn text(&self, images: &mut Images) -> Cow<'a, str> {
        let items = match self {
            Self::Text(text) => return Cow::Borrowed(*text),
            Self::Items(List(items)) => items.as_slice(),
        };
        match items {
            [DecisionItem::Message(message)] if message.role == DecisionRole::User => message.content.text(images),
            _ => Cow::Owned(Vec::from_iter(items.iter().map(|item| item.line(images))).join("\n")),
        }
    }
}

keywords! {
    enum DecisionItemType {
        Message = "message",
        Call = "function_call",
        Output = "function_call_output",
        CustomCall = "custom_tool_call",
        CustomOutput = "custom_tool_call_output",
    } else unsupported
}

#[derive(JsonSchema)]
#[serde(untagged)]
pub enum DecisionItem<'a> {
    Message(DecisionMessage<'a>),
    Call(DecisionCall<'a>),
    CustomCall(DecisionCustomCall<'a>),
    Output(DecisionCallOutput<'a>),
}

impl<'a> FromField<'a> for DecisionItem<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        match field.member::<Option<DecisionItemType>>("type")? {
            None | Some(DecisionItemType::Message) => field.read().map(Self::Message),
            Some(DecisionItemType::Call) => field.read().map(Self::Call),
            Some(DecisionItemType::CustomCall) => field.read().map(Self::CustomCall),
            Some(DecisionItemType::Output | DecisionItemType::CustomOutput) => field.read().map(Self::Output),
        }
    }
}

impl DecisionItem<'_> {
    fn line(&self, images: &mut Images) -> String {
        let mut line = match self {
            Self::Message(DecisionMessage { role, phase, content }) => {
                json!({"role": role, "phase": phase, "content": content.text(images)})
            }
            Self::Call(DecisionCall { call_id, namespace, name, arguments, .. }) => {
                json!({"call_id": call_id, "namespace": namespace, "name": name, "arguments": arguments})
            }
            Self::CustomCall(DecisionCustomCall { call_id, namespace, name, input, .. }) => {
                json!({"call_id": call_id, "namespace": namespace, "name": name, "input": input})
            }
            Self::Output(DecisionCallOutput { call_id, output, .. }) => {
                json!({"call_id": call_id, "output": output.text(images)})
            }
        };
        line.as_object_mut().expect("each line is an object").retain(|_, value| !value.is_null());
        line.to_string()
    }
}

keywords! {
    #[derive(serde::Serialize)]
    enum DecisionRole { System = "system", Developer = "developer", User = "user", Assistant = "assistant" }
}

request_type! {
    pub struct DecisionMessage<'a> {
        role: DecisionRole,
        phase: Option<&'a str>,
        content: DecisionText<'a>,
    }
    refuses ["tool_calls", "function_call", "tool_call_id"] with "Send calls and outputs as items of their own."
    refuses ["name", "reasoning_content", "reasoning", "thinking"]
}

request_type! {
    pub struct DecisionCall<'a> {
        call_id: &'a str,
        namespace: Option<&'a str>,
        name: &'a str,
        arguments: &'a str,
    }
    checks { r#type: DecisionItemType }
}

request_type! {
    pub struct DecisionCustomCall<'a> {
        call_id: &'a str,
        namespace: Option<&'a str>,
        name: &'a str,
        input: &'a str,
    }
    checks { r#type: DecisionItemType }
}

request_type! {
    pub struct DecisionCallOutput<'a> {
        call_id: &'a str,
        output: DecisionText<'a>,
    }
    checks { r#type: DecisionItemType }
}

#[derive(JsonSchema)]
#[serde(untagged)]
pub enum DecisionText<'a> {
    Text(&'a str),
    Parts(List<DecisionPart<'a>, 0, MAX_ITEMS>),
}

impl<'a> FromField<'a> for DecisionText<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        match field.value {
            Value::String(text) => Ok(Self::Text(text)),
            Value::Array(_) => field.read().map(Self::Parts),
            _ => Err(field.must_be("a string or a list of parts")),
        }
    }
}

impl<'a> DecisionText<'a> {
    /// Parts are joined by newlines, as on the chat routes.
    pub fn text(&self, images: &mut Images) -> Cow<'a, str> {
        match self {
            Self::Text(text) => Cow::Borrowed(*text),
            Self::Parts(List(parts)) => {
                Cow::Owned(Vec::from_iter(parts.iter().map(|part| part.text(images))).join("\n"))
            }
        }
    }
}

keywords! {
    enum DecisionPartType {
        Input = "input_text",
        Output = "output_text",
        Refusal = "refusal",
        Json = "input_json",
        Image = "input_image",
    } else unsupported
}

#[derive(JsonSchema)]
#[serde(untagged)]
pub enum DecisionPart<'a> {
    Text(DecisionTextPart<'a>),
    Refusal(DecisionRefusalPart<'a>),
    Json(DecisionJsonPart<'a>),
    Image(InputImagePart),
}

impl<'a> FromField<'a> for DecisionPart<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        field.object()?;
        match field.member::<DecisionPartType>("type")? {
            DecisionPartType::Input | DecisionPartType::Output => field.read().map(Self::Text),
            DecisionPartType::Refusal => field.read().map(Self::Refusal),
            DecisionPartType::Image => field.read().map(Self::Image),
            DecisionPartType::Json => field.read().map(Self::Json),
        }
    }
}

impl DecisionPart<'_> {
    fn text(&self, images: &mut Images) -> String {
        match self {
            Self::Text(part) => part.text.to_owned(),
            Self::Refusal(part) => part.refusal.to_owned(),
            Self::Json(part) => part.data.value.to_string(),
            Self::Image(part) => {
                images.push(part.source());
                image_name(images.len())
            }
        }
    }
}

request_type! {
    pub struct DecisionTextPart<'a> {
        text: &'a str,
    }
    checks { r#type: DecisionPartType }
}

request_type! {
    pub struct DecisionRefusalPart<'a> {
        refusal: &'a str,
    }
    checks { r#type: DecisionPartType }
}

request_type! {
    pub struct DecisionJsonPart<'a> {
        data: Field<'a>,
    }
    checks { r#type: DecisionPartType }
}
