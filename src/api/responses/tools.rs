//! The kinds of tool that a request may declare.

use schemars::{JsonSchema, json_schema};
use serde_json::{Map, Value};

use crate::api::chat::ToolMode;
use crate::api::conversation::FunctionName;
use crate::api::reading::{Field, FromField, Lazy, List, Result, inline_schema, keywords, request_type};

pub const MAX_TOOLS: usize = 512;

/// OpenAI's servers run these tools themselves, so a client loses no call of its own if the model isn't told of them.
const HOSTED_TYPES: [&str; 9] = [
    "code_interpreter",
    "file_search",
    "image_generation",
    "mcp",
    "programmatic_tool_calling",
    "web_search",
    "web_search_2025_08_26",
    "web_search_preview",
    "web_search_preview_2025_03_11",
];

pub type ToolList<'a> = List<Lazy<'a, Tool<'a>>, 0, MAX_TOOLS>;

pub fn is_hosted(tool: &Value) -> bool {
    match tool["type"].as_str() {
        Some("tool_search") => tool["execution"].is_null() || tool["execution"] == "server",
        Some(kind) => HOSTED_TYPES.contains(&kind),
        None => false,
    }
}

keywords! {
    enum ToolType { Function = "function", Custom = "custom", Namespace = "namespace", Search = "tool_search" } else unsupported
}

#[derive(JsonSchema)]
#[serde(untagged)]
#[schemars(rename = "ResponsesTool")]
pub enum Tool<'a> {
    Callable(Callable<'a>),
    Namespace(Namespace<'a>),
    Search(SearchTool<'a>),
    Hosted(HostedTool),
}

impl<'a> FromField<'a> for Tool<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        field.object()?;
        if is_hosted(field.value) {
            return Ok(Self::Hosted(HostedTool));
        }
        match field.member("type")? {
            ToolType::Function | ToolType::Custom => field.read().map(Self::Callable),
            ToolType::Namespace => field.read().map(Self::Namespace),
            ToolType::Search => field.read().map(Self::Search),
        }
    }
}

pub struct HostedTool;

inline_schema!(impl [] HostedTool, |_| {
    json_schema!({
        "type": "object",
        "description": "A hosted tool. It is left out of the prompt, and out of the response's `tools`.",
        "properties": {"type": {"enum": HOSTED_TYPES}},
        "required": ["type"]
    })
});

keywords! {
    enum CallableType { Function = "function", Custom = "custom" } else unsupported
}

/// A tool that may stand in a namespace.
#[derive(JsonSchema)]
#[serde(untagged)]
pub enum Callable<'a> {
    Function(FunctionTool<'a>),
    Custom(FreeFormTool<'a>),
}

impl<'a> FromField<'a> for Callable<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        field.object()?;
        match field.member("type")? {
            CallableType::Function => field.read().map(Self::Function),
            CallableType::Custom => field.read().map(Self::Custom),
        }
    }
}

request_type! {
    /// A function tool. Its `description` is also passed to the chat template.
    pub struct FunctionTool<'a> {
        pub name: FunctionName<'a>,
        pub parameters: Option<&'a Map<String, Value>>,
        pub strict: Option<bool>,
    }
    checks { r#type: CallableType }
    refuses ["input_schema", "function"] with "On this route a tool has its own `name` and `parameters`."
    refuses ["input_examples", "examples"]
}

request_type! {
    /// A `custom` tool, whose input is free text. The model is offered a function of one string.
    pub struct FreeFormTool<'a> {
        pub name: FunctionName<'a>,
        pub description: Option<&'a str>,
        pub format: Option<Lazy<'a, InputFormat<'a>>>,
    }
    checks { r#type: CallableType }
    refuses ["parameters", "input_schema", "custom"] with "A custom tool has only a `name`, a `description` and a `format`."
}

keywords! {
    pub enum InputFormatType { Text = "text", Grammar = "grammar" }
}

request_type! {
    /// A grammar is shown to the model, but it is not enforced.
    pub struct InputFormat<'a> {
        pub r#type: InputFormatType,
        pub syntax: Option<&'a str>,
        pub definition: Option<&'a str>,
    }
}

request_type! {
    /// A group of tools. The model knows each of them as `NAMESPACE__NAME`.
    pub struct Namespace<'a> {
        pub name: FunctionName<'a>,
        pub description: Option<&'a str>,
        pub tools: List<Lazy<'a, Callable<'a>>, 1, MAX_TOOLS>,
    }
    checks { r#type: ToolType }
}

keywords! {
    enum Execution { Server = "server", Client = "client" }
}

request_type! {
    /// A search for further tools. If the client runs it, the model is offered a function named `tool_search`.
    pub struct SearchTool<'a> {
        pub parameters: Option<&'a Map<String, Value>>,
    }
    checks { r#type: ToolType, execution: Option<Execution> }
}

#[derive(JsonSchema)]
#[serde(untagged)]
pub enum CallChoice<'a> {
    Mode(ToolMode),
    Named(ChosenTool<'a>),
}

impl<'a> FromField<'a> for CallChoice<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        if field.value.is_object() { field.read().map(Self::Named) } else { field.read().map(Self::Mode) }
    }
}

request_type! {
    pub struct ChosenTool<'a> {
        pub name: FunctionName<'a>,
        /// It is needed only if tools in several namespaces have this name.
        pub namespace: Option<&'a str>,
    }
    checks { r#type: CallableType }
    refuses ["function", "custom"] with "On this route the choice has its own `name`."
}
