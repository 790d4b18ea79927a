//! `tools`, `tool_choice` and `parallel_tool_calls`: which functions a reply may call, or must.

use schemars::JsonSchema;
use serde_json::{Map, Value};

use crate::api::conversation::{FunctionName, check_size, check_tools, tool_definition};
use crate::api::reading::{Field, FromField, Lazy, List, Result, keywords, request_type};
use crate::chat::{self, Tools};

request_type! {
    pub struct ToolFields<'a> {
        tools: Option<Lazy<'a, List<Lazy<'a, DeclaredTool<'a>>, 0, 512>>>,
        /// Says whether the reply may or must call a tool. `required` and a named tool are enforced by a grammar.
        tool_choice: Option<ToolChoice<'a>>,
        parallel_tool_calls: Option<bool>,
    }
    refuses ["functions"] with "Use `tools`."
}

request_type! {
    #[schemars(rename = "Tool")]
    struct DeclaredTool<'a> {
        function: Function<'a>,
    }
    checks { r#type: Option<ToolType> }
    refuses ["parameters", "input_schema", "strict"] with "A chat's tool has its `parameters` and `strict` in `function`."
}

keywords! {
    pub enum ToolType { Function = "function" } else unsupported
}

request_type! {
    /// Other fields, such as `description`, are passed to the chat template.
    struct Function<'a> {
        name: FunctionName<'a>,
        /// The JSON schema of the function's arguments.
        parameters: Option<&'a Map<String, Value>>,
        /// If true, the arguments are constrained to match `parameters`, whatever the `tool_choice`.
        strict: Option<bool>,
    }
    refuses ["input_schema"] with "Use `parameters`."
}

keywords! {
    pub enum ToolMode { None = "none", Auto = "auto", Required = "required" }
}

impl From<ToolMode> for chat::ToolChoice {
    fn from(mode: ToolMode) -> Self {
        match mode {
            ToolMode::None => Self::None,
            ToolMode::Auto => Self::Auto,
            ToolMode::Required => Self::Required,
        }
    }
}

#[derive(JsonSchema)]
#[serde(untagged)]
enum ToolChoice<'a> {
    Mode(ToolMode),
    Named(DeclaredTool<'a>),
}

impl<'a> FromField<'a> for ToolChoice<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        if field.value.is_object() {
            return field.read().map(Self::Named);
        }
        let wanted = |_| field.must_be("none, auto, required, or an object that names a function");
        field.clone().read().map(Self::Mode).map_err(wanted)
    }
}

impl ToolFields<'_> {
    pub fn read_tools(self) -> Result<Tools> {
        let choice = match self.tool_choice {
            None => chat::ToolChoice::Auto,
            Some(ToolChoice::Mode(ToolMode::None)) => return Ok(Tools::default()),
            Some(ToolChoice::Mode(mode)) => mode.into(),
            Some(ToolChoice::Named(tool)) => chat::ToolChoice::Named(tool.function.name.0.to_owned()),
        };
        let mut definitions = Vec::new();
        if let Some(tools) = self.tools {
            check_size(&tools.field)?;
            for tool in tools.get()?.0 {
                let Function { name, parameters, strict } = tool.get()?.function;
                let as_sent = || tool.field.value.clone();
                definitions.push(tool_definition(&tool.field, name, parameters, strict == Some(true), as_sent)?);
            }
        }
        check_tools(definitions, choice, self.parallel_tool_calls != Some(false), "tool_choice.function.name")
    }
}
