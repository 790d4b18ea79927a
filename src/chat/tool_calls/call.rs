//! Tools and tool calls.

use serde_json::{Value, json};

use super::parameters::{ValueKind, kind_of};

pub struct Tool {
    pub name: String,
    /// The JSON schema of the arguments, or null.
    pub parameters: Value,
    /// Whether a grammar constrains the arguments to the schema.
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

    /// Returns the schema that the grammar uses for the arguments. If the tool's schema has no required properties and
    /// no `$ref`, `allOf`, `anyOf` or `oneOf`, `additionalProperties` defaults to false.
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
    /// Whether this part continues the arguments of a call that an earlier part began.
    pub continues: bool,
}

impl ToolCall {
    /// Derives the call's id from `reply`, a hash of the inputs that determine the reply. A seeded request therefore
    /// gets the same ids every time.
    pub fn id(&self, reply: u64) -> String {
        short_id(xxhash_rust::xxh3::xxh3_64_with_seed(&(self.index as u64).to_le_bytes(), reply))
    }
}

/// Turns a hash into an id of nine letters and digits, which every family's template accepts in later turns.
pub(super) fn short_id(hash: u64) -> String {
    const LETTERS: &[u8; 62] = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
    (0..9).map(|place| char::from(LETTERS[(hash / 62_u64.pow(place) % 62) as usize])).collect()
}

/// What the tool call parser needs to know about a tool.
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
