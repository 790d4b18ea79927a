//! `response_format` and `structured_outputs`.

use serde_json::{Value, json};

use super::error::ApiError;
use super::fields::{Field, Object};
use crate::grammar::{JsonSpacing, Source};

const MAX_CHOICES: usize = 10_000;

/// A grammar that a request asks for.
pub struct Structure {
    /// What to blame if it doesn't compile.
    pub field: String,
    pub source: Source,
}

impl Structure {
    pub fn parse(options: &Object) -> Result<Option<Self>, ApiError> {
        let format = options.read("response_format", response_format)?.flatten();
        match (format, options.read("structured_outputs", structured_outputs)?.flatten()) {
            (Some(_), Some(other)) => Err(ApiError::invalid(&other.field, "can't be used beside `response_format`")),
            (format, other) => Ok(format.or(other)),
        }
    }

    fn of(field: &Field, source: Source) -> Self {
        Self { field: field.path().to_owned(), source }
    }
}

fn any_object() -> Value {
    json!({"type": "object"})
}

fn schema(field: &Field) -> Result<Value, ApiError> {
    let parsed = field.value.as_str().and_then(|text| serde_json::from_str(text).ok());
    match parsed.unwrap_or_else(|| field.value.clone()) {
        Value::Bool(true) => Ok(json!({})),
        schema @ Value::Object(_) => Ok(schema),
        _ => Err(field.must_be("a JSON schema")),
    }
}

fn response_format(field: &Field) -> Result<Option<Structure>, ApiError> {
    let format = field.object()?;
    let kind = format.require("type")?;
    let (field, schema) = match kind.string()? {
        "text" => return Ok(None),
        "json_object" => (kind, any_object()),
        "json_schema" => {
            let field = format.require("json_schema")?.object()?.require("schema")?;
            let schema = schema(&field)?;
            (field, schema)
        }
        _ => return Err(kind.must_be("one of text, json_object and json_schema")),
    };
    Ok(Some(Structure::of(&field, Source::Json(schema, JsonSpacing::Bounded))))
}

fn structured_outputs(field: &Field) -> Result<Option<Structure>, ApiError> {
    let given = field.object()?;
    given.refuse(&["structural_tag", "disable_additional_properties"])?;
    let spacing = match given.read("whitespace_pattern", Field::string)? {
        _ if given.flag("disable_any_whitespace", false)? => JsonSpacing::Fixed,
        Some(pattern) => JsonSpacing::Pattern(pattern.to_owned()),
        None => JsonSpacing::Bounded,
    };
    let choices = |field: &Field| field.items(1..=MAX_CHOICES)?.map(|item| Ok(item.string()?.to_owned())).collect();
    let sources = [
        ("json", given.read("json", schema)?.map(|schema| Source::Json(schema, spacing.clone()))),
        ("json_object", given.flag("json_object", false)?.then(|| Source::Json(any_object(), spacing))),
        ("regex", given.read("regex", Field::string)?.map(|pattern| Source::Regex(pattern.to_owned()))),
        ("choice", given.read("choice", choices)?.map(Source::Choice)),
        ("grammar", given.read("grammar", Field::string)?.map(|text| Source::Grammar(text.to_owned()))),
    ];
    let mut asked = sources
        .into_iter()
        .filter_map(|(name, source)| Some(Structure { field: given.path_of(name), source: source? }));
    match (asked.next(), asked.next()) {
        (Some(first), Some(second)) => {
            Err(ApiError::invalid(&second.field, format!("can't be used beside `{}`", first.field)))
        }
        (first, _) => Ok(first),
    }
}
