//! Tools, and calls of them.

use serde_json::{Value, json};

use super::parameters::{ValueKind, kind_of};

pub struct Tool {
    pub name: String,
    /// The JSON schema of the arguments, or null.
    pub parameters: Value,
    /// A grammar holds its arguments to their schema.
    pub is_enforced: bool,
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
        if !self.is_enforced {
            return json!({"type": "object"});
        }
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

/// A call, or in a stream a part of one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ToolCall {
    /// The call's index among the calls of its choice.
    pub index: usize,
    pub name: String,
    /// The arguments as a JSON object, exactly as the model wrote it if that is valid JSON.
    pub arguments: String,
    /// The position of the generated token in which the call begins.
    pub position: usize,
    /// The arguments go on from an earlier part of the call.
    pub continues: bool,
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

/// What reading a call needs to know of its tool.
#[derive(Clone)]
pub(super) struct KnownTool {
    pub name: String,
    pub is_enforced: bool,
    kinds: Vec<(String, ValueKind)>,
}

impl KnownTool {
    pub fn new(Tool { name, parameters, is_enforced }: &Tool) -> Self {
        let properties = parameters["properties"].as_object().into_iter().flatten();
        let kinds = properties.map(|(key, schema)| (key.clone(), kind_of(schema))).collect();
        Self { name: name.clone(), is_enforced: *is_enforced, kinds }
    }

    pub fn kind(&self, parameter: &str) -> Option<ValueKind> {
        self.kinds.iter().find(|(key, _)| key == parameter).map(|&(_, kind)| kind)
    }
}
