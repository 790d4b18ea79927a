//! A prompt that is given as text or as token ids.

use schemars::JsonSchema;
use serde_json::Value;

use super::sampling::MAX_CHOICES;
use crate::api::reading::{Field, FromField, Lazy, List, Result, TokenIds, UNLIMITED};
use crate::engine::Prompt;

#[derive(JsonSchema)]
#[serde(untagged)]
pub enum Prompts<'a> {
    One(Lazy<'a, TextOrIds<'a>>),
    Many(List<Lazy<'a, TextOrIds<'a>>, 1, MAX_CHOICES>),
}

impl<'a> FromField<'a> for Prompts<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        match field.value[0] {
            Value::String(_) | Value::Array(_) => field.read().map(Self::Many),
            _ => field.read().map(Self::One),
        }
    }
}

impl<'a> Prompts<'a> {
    pub fn into_list(self) -> Vec<Lazy<'a, TextOrIds<'a>>> {
        match self {
            Self::One(prompt) => vec![prompt],
            Self::Many(List(prompts)) => prompts,
        }
    }
}

#[derive(JsonSchema)]
#[serde(untagged)]
pub enum TextOrIds<'a> {
    Text(&'a str),
    Ids(TokenIds<1, UNLIMITED>),
}

impl<'a> FromField<'a> for TextOrIds<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        match field.value {
            Value::String(text) => Ok(Self::Text(text)),
            Value::Array(_) => field.read().map(Self::Ids),
            _ => Err(field.must_be("a string or a list of token ids")),
        }
    }
}

/// Tokenizes a prompt if it is text. A text that is far over `limit` tokens is refused without being tokenized.
pub fn read_prompt<'a>(prompt: &Lazy<'a, TextOrIds<'a>>, add_special_tokens: bool, limit: usize) -> Result<Prompt> {
    let text = match prompt.get()? {
        TextOrIds::Ids(TokenIds(ids)) => return Ok(ids.into()),
        TextOrIds::Text(text) => text.to_owned().into(),
    };
    let Field { service, parsing, .. } = prompt.field;
    let tokens = parsing.encode(prompt.field.path(), &text, add_special_tokens, limit)?;
    let added_prefix = if add_special_tokens { service.info.tokenizer.added_prefix().len() } else { 0 };
    let mut prompt = Prompt::from(tokens);
    prompt.added_prefix = added_prefix;
    Ok(prompt)
}
