//! `response_format` and `structured_outputs`.

use serde_json::{Value, json};

use super::error::ApiError;
use super::fields::{Field, Object};
use crate::grammar::{Json, JsonSpacing, Source};

const MAX_CHOICES: usize = 10_000;
/// How other servers are asked for a grammar. Ignoring one would serve free text.
const OTHER_SPELLINGS: [&str; 8] =
    ["ebnf", "grammar", "guided_choice", "guided_grammar", "guided_json", "guided_regex", "json_schema", "regex"];
const SPACING_FIELDS: [&str; 2] = ["disable_any_whitespace", "whitespace_pattern"];

/// A grammar that a request asks for.
pub struct Structure {
    /// What to blame if it doesn't compile.
    pub field: String,
    pub source: Source,
}

impl Structure {
    pub fn parse(options: &Object) -> Result<Option<Self>, ApiError> {
        options.refuse(&OTHER_SPELLINGS).map_err(|error| error.with_advice("Use `structured_outputs`."))?;
        let spacing = options.read("structured_outputs", spacing)?.unwrap_or_default();
        let format = options.read("response_format", |field| response_format(field, &spacing))?.flatten();
        match (format, options.read("structured_outputs", |field| structured_outputs(field, &spacing))?.flatten()) {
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

fn spacing(field: &Field) -> Result<JsonSpacing, ApiError> {
    let given = field.object()?;
    Ok(match given.read("whitespace_pattern", Field::string)? {
        _ if given.flag("disable_any_whitespace", false)? => JsonSpacing::Fixed,
        Some(pattern) => JsonSpacing::Pattern(pattern.to_owned()),
        None => JsonSpacing::Bounded,
    })
}

fn response_format(field: &Field, spacing: &JsonSpacing) -> Result<Option<Structure>, ApiError> {
    let format = field.object()?;
    let kind = format.require("type")?;
    let given = match kind.string()? {
        "text" => return Ok(None),
        // Some servers take a schema here.
        "json_object" => format.get("schema"),
        "json_schema" => Some(format.require("json_schema")?.object()?.require("schema")?),
        _ => return Err(kind.must_be("one of text, json_object and json_schema")),
    };
    let schema = given.as_ref().map_or_else(|| Ok(any_object()), schema)?;
    Ok(Some(Structure::of(&given.unwrap_or(kind), Source::Json(Json { schema, spacing: spacing.clone() }))))
}

fn structured_outputs(field: &Field, spacing: &JsonSpacing) -> Result<Option<Structure>, ApiError> {
    let given = field.object()?;
    given.refuse(&["structural_tag", "disable_additional_properties"])?;
    let json = |schema| Source::Json(Json { schema, spacing: spacing.clone() });
    let choices = |field: &Field| field.items(1..=MAX_CHOICES)?.map(|item| Ok(item.string()?.to_owned())).collect();
    let sources = [
        ("json", given.read("json", schema)?.map(json)),
        ("json_object", given.flag("json_object", false)?.then(|| json(any_object()))),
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
        (Some(only), None) => Ok(Some(only)),
        (None, _) => {
            // What else is set here is most likely a misspelt grammar.
            let others: Vec<_> =
                given.fields.keys().map(String::as_str).filter(|name| !SPACING_FIELDS.contains(name)).collect();
            let advice = "A grammar goes in `json`, `json_object`, `regex`, `choice` or `grammar`.";
            given.refuse(&others).map(|()| None).map_err(|error| error.with_advice(advice))
        }
    }
}
