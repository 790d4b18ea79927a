//! Tools, and calls of them.

use serde_json::{Value, json};

use super::parameters::{ValueKind, kind_of};

pub struct Tool {
    pub name: String,
    /// The JSON schema of the arguments, or null.
    pub parameters: Value,
}

impl Tool {
    pub fn takes_object(&self) -> bool {
        match &self.parameters["type"] {
            Value::Null => true,
            Value::Array(types) => types.contains(&json!("object")),
            other => *other == "object",
        }
    }

    /// Returns the schema of the arguments. A function takes only the arguments that it names, unless it says
    /// otherwise.
    pub(super) fn schema(&self) -> Value {
        let mut schema = self.parameters.as_object().cloned().unwrap_or_default();
        schema.insert("type".to_owned(), "object".into());
        let sources_of_names = ["$ref", "allOf", "anyOf", "oneOf"];
        let requires_none = self.parameters["required"].as_array().is_none_or(Vec::is_empty);
        if requires_none && sources_of_names.iter().all(|keyword| !schema.contains_key(*keyword)) {
            schema.entry("additionalProperties").or_insert(false.into());
        }
        schema.into()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    /// The call's index among the calls of its choice.
    pub index: usize,
    pub name: String,
    /// The arguments as a JSON object, exactly as the model wrote it if its format is JSON.
    pub arguments: String,
}

impl ToolCall {
    /// Derives the call's id from `reply`, a hash of what determines the reply, so that a seeded request repeats its
    /// ids too.
    pub fn id(&self, reply: u64) -> String {
        short_id(xxhash_rust::xxh3::xxh3_64_with_seed(&(self.index as u64).to_le_bytes(), reply))
    }
}

/// Turns a hash into nine letters and digits, an id that every family's template accepts back.
pub(super) fn short_id(hash: u64) -> String {
    const LETTERS: &[u8; 62] = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
    (0..9).map(|place| char::from(LETTERS[(hash / 62_u64.pow(place) % 62) as usize])).collect()
}

/// The tools that a reply may call, each with the kinds of its parameters.
#[derive(Clone)]
pub(super) struct KnownTools(Vec<(String, Vec<(String, ValueKind)>)>);

impl KnownTools {
    pub fn new(tools: &[Tool]) -> Self {
        let kinds = |tool: &Tool| {
            let properties = tool.parameters["properties"].as_object().into_iter().flatten();
            properties.map(|(key, schema)| (key.clone(), kind_of(schema))).collect()
        };
        Self(tools.iter().map(|tool| (tool.name.clone(), kinds(tool))).collect())
    }

    pub fn kind(&self, tool: &str, parameter: &str) -> Option<ValueKind> {
        let (_, kinds) = self.0.iter().find(|(name, _)| name == tool)?;
        kinds.iter().find(|(key, _)| key == parameter).map(|&(_, kind)| kind)
    }

    /// Returns `None` unless there is such a tool.
    pub fn call(&self, name: &str, arguments: String) -> Option<ToolCall> {
        self.0.iter().any(|(known, _)| known == name).then(|| ToolCall { index: 0, name: name.to_owned(), arguments })
    }

    pub fn call_with(&self, name: &str, arguments: Vec<(String, Value)>) -> Option<ToolCall> {
        self.call(name, crate::text::python_style_json(&Value::Object(arguments.into_iter().collect())))
    }
}
