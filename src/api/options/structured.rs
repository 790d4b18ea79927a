//! `response_format` and `structured_outputs`.

use schemars::json_schema;
use serde_json::{Value, json};

use crate::api::error::ApiError;
use crate::api::reading::{Field, FromField, Lazy, List, Result, inline_schema, keywords, request_type};
use crate::grammar::{Json, JsonSpacing, Source};

request_type! {
    pub struct StructureFields<'a> {
        response_format: Option<Lazy<'a, ResponseFormat<'a>>>,
        structured_outputs: Option<Lazy<'a, StructuredOutputs<'a>>>,
    }
    refuses [
        "ebnf", "grammar", "guided_choice", "guided_grammar", "guided_json", "guided_regex", "json_schema", "regex",
    ] with "Use `structured_outputs`."
}

request_type! {
    struct ResponseFormat<'a> {
        r#type: Lazy<'a, ResponseType>,
        /// With the type `json_object`, the reply is constrained to this schema.
        schema: Option<Lazy<'a, SchemaValue>>,
        /// The schema that the reply is constrained to. The type `json_schema` requires it.
        json_schema: Option<Lazy<'a, NamedSchema<'a>>>,
    }
}

keywords! {
    enum ResponseType { Text = "text", JsonObject = "json_object", JsonSchema = "json_schema" }
}

request_type! {
    struct NamedSchema<'a> {
        schema: Lazy<'a, SchemaValue>,
    }
}

request_type! {
    /// A constraint on the reply, given by at most one of `json`, `json_object`, `regex`, `choice` and `grammar`.
    struct StructuredOutputs<'a> {
        /// A JSON schema, or its text.
        json: Option<SchemaValue>,
        json_object: Option<bool>,
        regex: Option<&'a str>,
        choice: Option<List<&'a str, 1, 10_000>>,
        /// A grammar in Lark or GBNF.
        grammar: Option<&'a str>,
        /// If true, JSON gets one space after each comma and colon, and no other white space.
        disable_any_whitespace: Option<bool>,
        /// A regex for the white space in JSON.
        whitespace_pattern: Option<&'a str>,
    }
    refuses ["structural_tag", "disable_additional_properties"]
}

/// A JSON schema, which is always an object once it has been read.
pub struct SchemaValue(Value);

impl FromField<'_> for SchemaValue {
    fn read(field: Field) -> Result<Self> {
        let parsed = field.inner_json()?;
        // The schema is copied here, and again as it is rewritten.
        field.hold_copies(parsed.as_ref().unwrap_or(field.value), 3)?;
        match parsed.unwrap_or_else(|| field.value.clone()) {
            Value::Bool(true) => Ok(Self(json!({}))),
            schema @ Value::Object(_) => Ok(Self(schema)),
            _ => Err(field.must_be("a JSON schema")),
        }
    }
}

inline_schema!(impl [] SchemaValue, |_| json_schema!({"type": ["object", "string"]}));

impl SchemaValue {
    pub fn any_object() -> Self {
        Self(json!({"type": "object"}))
    }

    fn into_source(self, spacing: &JsonSpacing) -> Source {
        Source::Json(Json::new(self.0, spacing.clone()))
    }
}

/// A grammar that a request asks for.
pub struct Structure {
    /// The request field that the error names if the grammar doesn't compile.
    pub field: String,
    pub source: Source,
}

/// A JSON schema for the answer, from a field that a route has in place of `response_format`.
pub struct AnswerSchema {
    pub field: String,
    pub schema: SchemaValue,
}

impl StructureFields<'_> {
    /// Returns the grammar that these fields or the route's `own` schema ask for. Fails if they ask for more than one.
    pub fn structure(&self, own: Option<AnswerSchema>) -> Result<Option<Structure>> {
        let (spacing, of_outputs) = match &self.structured_outputs {
            Some(lazy) => {
                let outputs = lazy.get()?;
                (outputs.spacing(), outputs.into_structure(&lazy.field)?)
            }
            None => Default::default(),
        };
        let of_format = self.response_format.as_ref().map(|format| response_structure(format, &spacing));
        let own = own.map(|own| Structure { field: own.field, source: own.schema.into_source(&spacing) });
        only_one([own, of_format.transpose()?.flatten(), of_outputs].into_iter().flatten())
    }
}

fn only_one(mut asked: impl Iterator<Item = Structure>) -> Result<Option<Structure>> {
    match (asked.next(), asked.next()) {
        (Some(first), Some(second)) => {
            Err(ApiError::invalid(&second.field, format!("can't be used beside `{}`", first.field)))
        }
        (only, _) => Ok(only),
    }
}

fn response_structure<'a>(lazy: &Lazy<'a, ResponseFormat<'a>>, spacing: &JsonSpacing) -> Result<Option<Structure>> {
    let format = lazy.get()?;
    let refuse = |name| match lazy.field.get(name) {
        Some(member) if !member.is_off() => Err(member.unread()),
        _ => Ok(()),
    };
    let given = match format.r#type.get()? {
        ResponseType::Text => {
            refuse("schema")?;
            refuse("json_schema")?;
            return Ok(None);
        }
        ResponseType::JsonObject => {
            refuse("json_schema")?;
            format.schema
        }
        ResponseType::JsonSchema => {
            let named = format.json_schema.ok_or_else(|| lazy.field.missing("json_schema"))?;
            Some(named.get()?.schema)
        }
    };
    let source = Lazy::get_optional(&given)?.unwrap_or_else(SchemaValue::any_object).into_source(spacing);
    let blamed = given.map_or(format.r#type.field, |schema| schema.field);
    Ok(Some(Structure { field: blamed.path().to_owned(), source }))
}

impl StructuredOutputs<'_> {
    fn spacing(&self) -> JsonSpacing {
        match self.whitespace_pattern {
            _ if self.disable_any_whitespace == Some(true) => JsonSpacing::Fixed,
            Some(pattern) => JsonSpacing::Pattern(pattern.to_owned()),
            None => JsonSpacing::Bounded,
        }
    }

    /// Returns the grammar that these options ask for, if any. `field` is the field that they were read from.
    fn into_structure(self, field: &Field) -> Result<Option<Structure>> {
        let spacing = self.spacing();
        let sources = [
            ("json", self.json.map(|schema| schema.into_source(&spacing))),
            ("json_object", (self.json_object == Some(true)).then(|| SchemaValue::any_object().into_source(&spacing))),
            ("regex", self.regex.map(|pattern| Source::Regex(pattern.to_owned()))),
            ("choice", self.choice.map(|texts| Source::Choice(texts.0.into_iter().map(str::to_owned).collect()))),
            ("grammar", self.grammar.map(|text| Source::Grammar(text.to_owned()))),
        ];
        let asked = sources
            .into_iter()
            .filter_map(|(name, source)| Some(Structure { field: field.path_of(name), source: source? }));
        match only_one(asked)? {
            Some(only) => Ok(Some(only)),
            None => {
                // No constraint was given, so any other key here is most likely a misspelled constraint.
                let is_spacing = |name: &&str| ["disable_any_whitespace", "whitespace_pattern"].contains(name);
                let others = field.object()?.keys().map(String::as_str).filter(|name| !is_spacing(name));
                let advice = "A grammar goes in `json`, `json_object`, `regex`, `choice` or `grammar`.";
                field.refuse_members(others).map_err(|error| error.with_advice(advice))?;
                Ok(None)
            }
        }
    }
}
