//! A request's tools, and which of them the conversation has made available to the model.

use indexmap::IndexMap;
use serde_json::{Map, Value};

use crate::api::conversation::{FunctionName, check_tools, repeated_name, tool_definition, tool_for_template};
use crate::api::reading::{Lazy, Result, keywords, request_type};
use crate::chat::{ToolChoice, ToolDefinition, Tools};

/// Maps each key of a tool to the name that chat templates use for it.
const TOOL_KEYS: [(&str, &str); 5] = [
    ("name", "name"),
    ("description", "description"),
    ("input_schema", "parameters"),
    ("input_examples", "examples"),
    ("strict", "strict"),
];

keywords! {
    enum CustomType { Custom = "custom" } else unsupported
}

request_type! {
    /// A tool. Its `description` and `input_examples` are also passed to the chat template.
    pub struct CustomTool<'a> {
        name: FunctionName<'a>,
        input_schema: Option<&'a Map<String, Value>>,
        strict: Option<bool>,
        /// If true, the model is offered the tool only once a `tool_reference` or `tool_choice` names it.
        defer_loading: Option<bool>,
    }
    checks { r#type: Option<CustomType> }
    refuses ["parameters", "function"] with "On this route a tool has its own `name` and `input_schema`."
    refuses ["examples"] with "Use `input_examples`."
}

struct ListedTool {
    definition: ToolDefinition,
    is_offered: bool,
}

#[derive(Default)]
pub struct Toolbox(IndexMap<String, ListedTool>);

impl Toolbox {
    pub fn declare<'a>(&mut self, tool: &Lazy<'a, CustomTool<'a>>) -> Result<()> {
        let CustomTool { name, input_schema, strict, defer_loading, .. } = tool.get()?;
        if self.0.contains_key(name.0) {
            return Err(repeated_name(tool.field.path(), name.0));
        }
        let for_template = || tool_for_template(&tool.field, &TOOL_KEYS);
        let definition = tool_definition(&tool.field, name, input_schema, strict == Some(true), for_template)?;
        let is_offered = defer_loading != Some(true);
        self.0.insert(definition.name.clone(), ListedTool { definition, is_offered });
        Ok(())
    }

    /// Offers or withdraws the tool that a reference names, and returns a line that tells the model so.
    pub fn set_offered<'a>(&mut self, reference: &Lazy<'a, &'a str>, is_offered: bool) -> Result<String> {
        let name = reference.get()?;
        let tool = self.0.get_mut(name).ok_or_else(|| reference.field.must_be("the name of one of `tools`"))?;
        tool.is_offered = is_offered;
        let change = if is_offered { "Loaded" } else { "Removed" };
        Ok(format!("{change} tool: {name}"))
    }

    pub fn finish(self, choice: ToolChoice, is_parallel: bool) -> Result<Tools> {
        let mut definitions = Vec::new();
        for ListedTool { definition, is_offered } in self.0.into_values() {
            let is_chosen = matches!(&choice, ToolChoice::Named(name) if *name == definition.name);
            if is_offered || is_chosen {
                definitions.push(definition);
            }
        }
        check_tools(definitions, choice, is_parallel, "tool_choice.name")
    }
}
