//! Gathers a request's tools of every kind into the flat list of functions that the model is offered.

use indexmap::IndexMap;
use serde_json::{Value, json};

use super::calls::{SEARCH_NAME, ToolIdentity, ToolKind, ToolNames, custom_parameters, flat_name};
use super::tools::{
    CallChoice, Callable, FreeFormTool, FunctionTool, InputFormatType, MAX_TOOLS, Namespace, SearchTool, Tool,
};
use crate::api::conversation::{
    FunctionName, TOOL_COPIES, check_tools, repeated_name, tool_definition, tool_for_template,
};
use crate::api::error::ApiError;
use crate::api::reading::{Field, Lazy, Result};
use crate::budget::Budget;
use crate::chat::{ToolChoice, ToolDefinition, Tools};

/// The keys of a tool that are passed to the chat template, under the same names.
const TOOL_KEYS: [&str; 4] = ["name", "description", "parameters", "strict"];

/// A tool in the form of a function.
struct FlatTool {
    /// The request field that declared the tool.
    path: String,
    identity: ToolIdentity,
    definition: ToolDefinition,
}

impl FlatTool {
    fn new(field: &Field, kind: ToolKind, namespace: Option<&str>, name: &str, definition: ToolDefinition) -> Self {
        let identity = ToolIdentity { kind, namespace: namespace.map(str::to_owned), name: name.to_owned() };
        Self { path: field.path().to_owned(), identity, definition }
    }

    fn of_callable(field: &Field, tool: Callable, namespace: Option<&str>) -> Result<Self> {
        match tool {
            Callable::Function(tool) => Self::of_function(field, tool, namespace),
            Callable::Custom(tool) => Self::of_custom(field, tool, namespace),
        }
    }

    fn of_function(field: &Field, tool: FunctionTool, namespace: Option<&str>) -> Result<Self> {
        let name = flat_name(namespace, tool.name.0);
        let is_strict = tool.strict == Some(true);
        let for_template = || {
            let mut listed = tool_for_template(field, &TOOL_KEYS.map(|key| (key, key)));
            listed["function"]["name"] = name.as_str().into();
            listed
        };
        let definition = tool_definition(field, FunctionName(&name), tool.parameters, is_strict, for_template)?;
        Ok(Self::new(field, ToolKind::Function, namespace, tool.name.0, definition))
    }

    fn of_custom(field: &Field, tool: FreeFormTool, namespace: Option<&str>) -> Result<Self> {
        let name = flat_name(namespace, tool.name.0);
        let parameters = custom_parameters();
        field.hold_copies(&parameters, TOOL_COPIES)?;
        let mut grammar = None;
        if let Some(lazy) = &tool.format {
            let format = lazy.get()?;
            if format.r#type == InputFormatType::Grammar {
                let syntax = format.syntax.ok_or_else(|| lazy.field.missing("syntax"))?;
                let rules = format.definition.ok_or_else(|| lazy.field.missing("definition"))?;
                grammar = Some((syntax, rules));
            }
        }
        let for_template = || {
            let mut paragraphs = Vec::from_iter(tool.description.map(str::to_owned));
            if let Some((syntax, rules)) = grammar {
                paragraphs.push(format!("The input must match this {syntax} grammar:\n{rules}"));
            }
            let description = paragraphs.join("\n\n");
            json!({"type": "function", "function": {"name": name, "description": description, "parameters": parameters}})
        };
        let definition = tool_definition(field, FunctionName(&name), parameters.as_object(), false, for_template)?;
        Ok(Self::new(field, ToolKind::Custom, namespace, tool.name.0, definition))
    }

    fn of_search(field: &Field, tool: SearchTool) -> Result<Self> {
        let for_template = || {
            let mut listed = tool_for_template(field, &TOOL_KEYS.map(|key| (key, key)));
            if let Value::Object(function) = &mut listed["function"] {
                function.shift_remove("name");
                function.shift_insert(0, "name".to_owned(), SEARCH_NAME.into());
            }
            listed
        };
        let definition = tool_definition(field, FunctionName(SEARCH_NAME), tool.parameters, false, for_template)?;
        Ok(Self::new(field, ToolKind::Search, None, SEARCH_NAME, definition))
    }

    /// Puts a namespace's description before this tool's own. `field` is this tool as the client sent it.
    fn introduce_namespace(&mut self, field: &Field, namespace: &str, description: &str) -> Result<()> {
        // A description that isn't a string would be lost below.
        field.member::<Option<&str>>("description")?;
        field.parsing.hold(TOOL_COPIES * description.len())?;
        let prefix = flat_name(Some(namespace), "");
        let mut text = format!("About the tools named {prefix}*: {description}");
        let own = &mut self.definition.for_template["function"]["description"];
        if let Some(own_text) = own.as_str().filter(|own_text| !own_text.is_empty()) {
            text.push_str("\n\n");
            text.push_str(own_text);
        }
        *own = text.into();
        Ok(())
    }
}

/// Only a namespace's first tool carries its description, which may be long.
fn flatten_namespace(namespace: Namespace) -> Result<Vec<FlatTool>> {
    let name = namespace.name.0;
    let mut description = namespace.description.filter(|text| !text.is_empty());
    let mut flat_tools = Vec::new();
    for tool in &namespace.tools.0 {
        let mut flat_tool = FlatTool::of_callable(&tool.field, tool.get()?, Some(name))?;
        if let Some(text) = description.take() {
            flat_tool.introduce_namespace(&tool.field, name, text)?;
        }
        flat_tools.push(flat_tool);
    }
    Ok(flat_tools)
}

/// Returns the functions that stand for a tool. There are none for a hosted tool.
fn flatten<'a>(tool: &Lazy<'a, Tool<'a>>) -> Result<Vec<FlatTool>> {
    match tool.get()? {
        Tool::Callable(callable) => Ok(vec![FlatTool::of_callable(&tool.field, callable, None)?]),
        Tool::Namespace(namespace) => flatten_namespace(namespace),
        Tool::Search(search) => Ok(vec![FlatTool::of_search(&tool.field, search)?]),
        Tool::Hosted(_) => Ok(Vec::new()),
    }
}

pub struct Toolbox {
    definitions: IndexMap<String, ToolDefinition>,
    names: ToolNames,
    /// The type of a hosted tool that was left out.
    hosted_type: Option<String>,
    /// The tools that items of the conversation have loaded, as the client sent them.
    pub loaded: Vec<Value>,
}

impl Toolbox {
    pub fn new(budget: &Budget) -> Self {
        Self { definitions: IndexMap::new(), names: ToolNames::new(budget), hosted_type: None, loaded: Vec::new() }
    }

    /// Adds the request's own `tools`.
    pub fn declare<'a>(&mut self, tools: &[Lazy<'a, Tool<'a>>]) -> Result<()> {
        for tool in tools {
            let flat_tools = flatten(tool)?;
            if flat_tools.is_empty() {
                self.hosted_type = tool.field.value["type"].as_str().map(str::to_owned);
            }
            for flat_tool in flat_tools {
                self.add(flat_tool)?;
            }
        }
        Ok(())
    }

    /// Adds the tools that an item of the conversation brings, and returns their flat names. Two searches may find the
    /// same tool, so a tool that is already there takes the later definition.
    pub fn load<'a>(&mut self, tools: &[Lazy<'a, Tool<'a>>]) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for tool in tools {
            for flat_tool in flatten(tool)? {
                let name = flat_tool.definition.name.clone();
                if self.names.get(&name) == Some(&flat_tool.identity) {
                    self.definitions.insert(name.clone(), flat_tool.definition);
                } else {
                    self.add(flat_tool)?;
                }
                names.push(name);
            }
            tool.field.hold_copies(tool.field.value, 2)?;
            self.loaded.push(tool.field.value.clone());
        }
        Ok(names)
    }

    fn add(&mut self, FlatTool { path, identity, definition }: FlatTool) -> Result<()> {
        let name = definition.name.clone();
        if self.definitions.contains_key(&name) {
            return Err(repeated_name(&path, &name));
        }
        if self.definitions.len() == MAX_TOOLS {
            return Err(ApiError::invalid(&path, format!("is beyond the limit of {MAX_TOOLS} tools in all")));
        }
        self.names.insert(name.clone(), identity)?;
        self.definitions.insert(name, definition);
        Ok(())
    }

    /// Returns the tools for the model, and the names with which its calls are converted for the client.
    pub fn finish(self, choice: Option<&CallChoice>, is_parallel: bool) -> Result<(Tools, ToolNames)> {
        let choice = match choice {
            None => ToolChoice::Auto,
            Some(CallChoice::Mode(mode)) => ToolChoice::from(*mode),
            Some(CallChoice::Named(tool)) => ToolChoice::Named(self.names.chosen(tool.namespace, tool.name.0)),
        };
        let needs_hosted_tool = matches!(choice, ToolChoice::Required) && self.definitions.is_empty();
        if needs_hosted_tool && let Some(kind) = &self.hosted_type {
            let problem = format!("demands a call, but this server can't run the hosted tool `{kind}`");
            return Err(ApiError::invalid("tool_choice", problem).with_code("unsupported_parameter"));
        }
        let definitions = self.definitions.into_values().collect();
        let tools = check_tools(definitions, choice, is_parallel, "tool_choice.name")?;
        Ok((tools, self.names))
    }
}
