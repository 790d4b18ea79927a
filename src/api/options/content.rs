//! A text that may be given in parts.

use std::borrow::Cow;

use schemars::JsonSchema;
use serde_json::Value;

use crate::api::reading::{Field, FromField, List, Result, keywords, request_type};

/// The most messages in a request, and the most parts or tool calls in a message.
pub const MAX_ITEMS: usize = 65_536;

#[derive(JsonSchema)]
#[serde(untagged)]
pub enum Content<'a> {
    Text(&'a str),
    Parts(List<TextPart<'a>, 0, MAX_ITEMS>),
}

impl<'a> FromField<'a> for Content<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        match field.value {
            Value::String(text) => Ok(Self::Text(text)),
            Value::Array(_) => field.read().map(Self::Parts),
            _ => Err(field.must_be("a string or a list of text parts")),
        }
    }
}

impl<'a> Content<'a> {
    pub fn texts(&self) -> Vec<&'a str> {
        match self {
            Self::Text(text) => vec![*text],
            Self::Parts(List(parts)) => parts.iter().map(|part| part.text).collect(),
        }
    }

    pub fn joined(&self, separator: &str) -> Cow<'a, str> {
        match self {
            Self::Text(text) => Cow::Borrowed(text),
            Self::Parts(_) => self.texts().join(separator).into(),
        }
    }
}

request_type! {
    pub struct TextPart<'a> {
        pub text: &'a str,
    }
    checks { r#type: Option<PartType> }
    refuses ["image_url", "image"] with "An image needs a part of its own."
}

keywords! {
    enum PartType { Text = "text" } else unsupported
}
