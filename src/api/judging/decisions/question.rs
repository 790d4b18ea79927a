//! The typed form into which both wire formats read a question.

use std::borrow::Cow;

use schemars::json_schema;
use serde_json::Value;

use crate::api::reading::{Field, FromField, Result, inline_schema};

pub const MAX_QUESTIONS: usize = 400;
pub const MAX_OPTIONS: usize = 255;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// The options are yes and no, in that order.
    Predicate,
    Choice,
    /// The options are levels, from the lowest to the highest.
    Score,
}

/// A question has no id, so its id can't reach the model.
pub struct Question<'a> {
    /// The request field that an error about the question's prompt names.
    pub field: String,
    pub kind: Kind,
    pub instructions: Option<Content<'a>>,
    pub options: Vec<AnswerOption<'a>>,
}

#[derive(Default)]
pub struct AnswerOption<'a> {
    pub name: Option<Content<'a>>,
    pub description: Option<Content<'a>>,
}

/// Something that the client wrote for the model to read.
pub enum Content<'a> {
    Text(Cow<'a, str>),
    /// Any JSON value but a string.
    Json(&'a Value),
}

impl<'a> From<&'a str> for Content<'a> {
    fn from(text: &'a str) -> Self {
        Self::Text(Cow::Borrowed(text))
    }
}

impl<'a> From<&'a Value> for Content<'a> {
    fn from(value: &'a Value) -> Self {
        match value {
            Value::String(text) => Self::Text(Cow::Borrowed(text.as_str())),
            _ => Self::Json(value),
        }
    }
}

impl<'a> FromField<'a> for Content<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        match field.value {
            value if has_rounded_integer(value) => {
                Err(field.invalid("has a number beyond 64 bits, which would be rounded; send it as a string"))
            }
            Value::String(_) | Value::Object(_) | Value::Array(_) => Ok(Self::from(field.value)),
            _ => Err(field.must_be("a string, an object or a list")),
        }
    }
}

/// The parser reads an integer that doesn't fit in 64 bits as a float, so the model would see other digits.
fn has_rounded_integer(value: &Value) -> bool {
    match value {
        Value::Number(number) => number.is_f64() && number.as_f64().is_some_and(|float| float.abs() >= i64::MAX as f64),
        Value::Array(items) => items.iter().any(has_rounded_integer),
        Value::Object(members) => members.values().any(has_rounded_integer),
        _ => false,
    }
}

inline_schema!(impl [] Content<'_>, |_| json_schema!({"type": ["string", "object", "array"]}));
