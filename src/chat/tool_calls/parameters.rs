//! Splits a tool's schema into its parameters, for the formats that don't write the arguments as one JSON object.

use serde_json::Value;

use super::call::Tool;

/// These schema keywords don't affect which values are valid.
const ANNOTATIONS: [&str; 7] = ["title", "description", "default", "examples", "deprecated", "$comment", "$schema"];
const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];
/// Each parameter with a `$ref` gets a copy of all the definitions. This limits the total size of those parameters.
const MAX_COPIED_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ValueKind {
    /// Any string.
    Text,
    /// One of a list of strings.
    Choice,
    /// A string with further constraints, or a value that may be a string. It is enforced as JSON.
    Limited,
    Json,
}

pub(super) struct Parameter<'a> {
    pub name: &'a str,
    pub is_required: bool,
    pub kind: ValueKind,
    /// The parameter's schema, with a copy of the tool's definitions if it has a `$ref`.
    pub schema: Value,
}

fn other_key<'a>(schema: &'a Value, known: &[&str]) -> Option<&'a String> {
    schema.as_object()?.keys().find(|key| !known.contains(&key.as_str()) && !ANNOTATIONS.contains(&key.as_str()))
}

pub(super) fn kind_of(schema: &Value) -> ValueKind {
    let is_string = schema["type"] == "string";
    let may_be_string = |schema: &Value| {
        schema["type"] == "string"
            || schema["type"].as_array().is_some_and(|types| types.iter().any(|kind| kind == "string"))
    };
    // A line break or a `<` in an unquoted choice could be mistaken for the end of the value.
    let is_line = |choice: &Value| choice.as_str().is_some_and(|text| !text.contains(['\n', '<']));
    let lists_lines =
        schema["enum"].as_array().is_some_and(|choices| !choices.is_empty() && choices.iter().all(is_line));
    if is_string && other_key(schema, &["type"]).is_none() {
        ValueKind::Text
    } else if lists_lines && (is_string || schema["type"].is_null()) && other_key(schema, &["type", "enum"]).is_none() {
        ValueKind::Choice
    } else if may_be_string(schema)
        || schema["anyOf"].as_array().is_some_and(|branches| branches.iter().any(may_be_string))
    {
        ValueKind::Limited
    } else {
        ValueKind::Json
    }
}

fn is_writable(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|letter| letter.is_alphanumeric() || "_-.$@".contains(letter))
}

/// Returns the parameters of a tool that is not enforced. It needs a grammar only because another tool is enforced, so
/// its calls must follow the format but not its schema.
fn unenforced(tool: &Tool) -> Vec<Parameter<'_>> {
    let properties = tool.parameters["properties"].as_object().into_iter().flatten();
    let any_value = properties.filter(|(name, _)| is_writable(name)).map(|(name, schema)| {
        let kind = if kind_of(schema) == ValueKind::Json { ValueKind::Json } else { ValueKind::Text };
        Parameter { name, is_required: false, kind, schema: serde_json::json!({}) }
    });
    any_value.collect()
}

/// Returns the tool's parameters. An error names the part of the schema that can't be enforced one parameter at a time.
pub(super) fn of(tool: &Tool) -> Result<Vec<Parameter<'_>>, String> {
    if !tool.is_enforced {
        return Ok(unenforced(tool));
    }
    let whole = &tool.parameters;
    let refusal = |what: String| format!("the tool `{}`: {what} in this model's calls", tool.name);
    let known = [&["type", "properties", "required", "additionalProperties"][..], &DEFINITIONS].concat();
    if let Some(key) = other_key(whole, &known) {
        return Err(refusal(format!("`{key}` beside the parameters can't be held to")));
    }
    let required = whole["required"].as_array().map_or(&[][..], Vec::as_slice);
    if let Some(name) =
        required.iter().find(|name| name.as_str().is_none_or(|name| whole["properties"].get(name).is_none()))
    {
        return Err(refusal(format!("the required {name} must be among `properties`")));
    }
    let mut parameters = Vec::new();
    let mut copied_bytes = 0;
    for (name, schema) in whole["properties"].as_object().into_iter().flatten() {
        if !is_writable(name) {
            return Err(refusal(format!("the name {name:?} can't be written")));
        }
        let kind = kind_of(schema);
        let mut schema = if *schema == true { serde_json::json!({}) } else { schema.clone() };
        if !schema.is_object() {
            return Err(refusal(format!("`{name}` must have an object for its schema")));
        }
        if schema.to_string().contains("\"$ref\":") {
            for key in DEFINITIONS {
                if !whole[key].is_null() {
                    schema[key] = whole[key].clone();
                }
            }
            let text = schema.to_string();
            copied_bytes += text.len();
            let is_definition = |target: &str| DEFINITIONS.iter().any(|key| target.starts_with(&format!("\"#/{key}/")));
            if copied_bytes > MAX_COPIED_BYTES || !text.split("\"$ref\":").skip(1).all(is_definition) {
                return Err(refusal(format!("`$ref` may lead only to {MAX_COPIED_BYTES} bytes of definitions")));
            }
        }
        parameters.push(Parameter { name, is_required: required.iter().any(|other| other == name), kind, schema });
    }
    Ok(parameters)
}
