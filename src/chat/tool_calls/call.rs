//! Tools and tool calls.

use indexmap::IndexMap;
use serde_json::{Value, json};

use super::unquoted::ValueTypes;

/// These schema keywords don't affect which values are valid.
pub(super) const ANNOTATIONS: [&str; 7] =
    ["title", "description", "default", "examples", "deprecated", "$comment", "$schema"];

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

    /// Returns the schema that the grammar uses for the arguments. A function that says nothing about its parameters
    /// takes none.
    pub(super) fn schema(&self) -> Value {
        if !self.is_enforced {
            return json!({"type": "object"});
        }
        let mut schema = self.parameters.as_object().cloned().unwrap_or_default();
        schema.insert("type".to_owned(), "object".into());
        let is_silent = |(keyword, value): (&String, &Value)| match keyword.as_str() {
            "properties" => *value == json!({}),
            "required" => *value == json!([]),
            keyword => keyword == "type" || ANNOTATIONS.contains(&keyword),
        };
        if schema.iter().all(is_silent) {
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
    /// The arguments as a JSON object, exactly as the model wrote it if that is valid JSON. The arguments of a long
    /// call that is cut off or malformed are not valid JSON.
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
pub fn short_id(hash: u64) -> String {
    const LETTERS: &[u8; 62] = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
    (0..9).map(|place| char::from(LETTERS[(hash / 62_u64.pow(place) % 62) as usize])).collect()
}

/// What the tool call parser needs to know about a tool.
#[derive(Clone)]
pub(super) struct KnownTool {
    pub name: String,
    pub is_enforced: bool,
    parameters: IndexMap<String, ValueTypes>,
}

impl KnownTool {
    pub fn new(Tool { name, parameters, is_enforced }: &Tool) -> Self {
        Self { name: name.clone(), is_enforced: *is_enforced, parameters: ValueTypes::of_parameters(parameters) }
    }

    /// Returns `None` for a parameter that the tool doesn't declare.
    pub fn types(&self, parameter: &str) -> Option<&ValueTypes> {
        self.parameters.get(parameter)
    }

    pub fn has_parameters(&self) -> bool {
        !self.parameters.is_empty()
    }
}
