//! Converts between the calls that a model writes, which are all calls of functions, and those that a client knows.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::api::reading::Result;
use crate::budget::{Budget, Charge, Purpose};
use crate::chat::EarlierCall;
use crate::chat::tool_calls::ToolCall;

/// The name of the function that stands for a `tool_search` tool, which has no name of its own.
pub const SEARCH_NAME: &str = "tool_search";
/// An entry of [`ToolNames`] takes this much besides its texts, with the room that a growing map leaves empty.
const ENTRY_BYTES: usize = 384;

#[derive(Clone, Copy, PartialEq)]
pub enum ToolKind {
    Function,
    Custom,
    Search,
}

/// A tool as the client knows it.
#[derive(Clone, PartialEq)]
pub struct ToolIdentity {
    pub kind: ToolKind,
    pub namespace: Option<String>,
    pub name: String,
}

/// Returns the name by which the model knows a tool.
pub fn flat_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        None | Some("") => name.to_owned(),
        Some(namespace) => format!("{namespace}__{name}"),
    }
}

/// Returns the parameters of the function that stands for a custom tool.
pub fn custom_parameters() -> Value {
    let input = json!({"type": "string", "description": "The tool's whole input, as free text."});
    json!({"type": "object", "properties": {"input": input}, "required": ["input"], "additionalProperties": false})
}

pub fn custom_arguments(input: &str) -> Value {
    json!({"input": input})
}

/// Returns the input of a custom tool's call. If the model wrote anything but the one string, the input is the whole
/// text of its arguments, so that nothing is lost.
pub fn custom_input(arguments: &str) -> String {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Arguments {
        input: String,
    }

    // serde would also read the struct from a list.
    let is_object = arguments.trim_start().starts_with('{');
    match serde_json::from_str(arguments) {
        Ok(Arguments { input }) if is_object => input,
        _ => arguments.to_owned(),
    }
}

/// The offered tools, by the names that the model knows.
pub struct ToolNames {
    identities: HashMap<String, ToolIdentity>,
    charge: Charge,
}

impl ToolNames {
    pub fn new(budget: &Budget) -> Self {
        Self { identities: HashMap::new(), charge: budget.empty_charge(Purpose::Work) }
    }

    pub fn get(&self, flat_name: &str) -> Option<&ToolIdentity> {
        self.identities.get(flat_name)
    }

    pub fn insert(&mut self, flat_name: String, identity: ToolIdentity) -> Result<()> {
        self.charge.grow(ENTRY_BYTES + 3 * flat_name.len())?;
        self.identities.insert(flat_name, identity);
        Ok(())
    }

    /// Returns the flat name of the tool that a `tool_choice` names. OpenAI's choice has no `namespace`, so a name
    /// alone also finds a tool within a namespace, if no other tool has that name.
    pub fn chosen(&self, namespace: Option<&str>, name: &str) -> String {
        let mut namesakes = self.identities.iter().filter(|(_, identity)| identity.name == name);
        let first = namesakes.next();
        let is_unique = namesakes.next().is_none();
        match first {
            Some((found, _)) if is_unique && namespace.is_none() => found.clone(),
            _ => flat_name(namespace, name),
        }
    }

    /// Returns the kind of tool that is called. A call of a tool that wasn't offered counts as a function's.
    pub fn kind_of(&self, call: &ToolCall) -> ToolKind {
        self.get(&call.name).map_or(ToolKind::Function, |identity| identity.kind)
    }

    /// Returns a call as it is read when the client sends its item back.
    pub fn earlier_call(&self, id: String, call: &ToolCall) -> EarlierCall {
        let arguments = match self.kind_of(call) {
            ToolKind::Custom => custom_arguments(&custom_input(&call.arguments)),
            ToolKind::Function | ToolKind::Search => EarlierCall::parse_arguments(&call.arguments),
        };
        EarlierCall { id, name: call.name.clone(), arguments }
    }
}
