//! `tools`, `tool_choice` and `parallel_tool_calls`, and the calls in earlier messages.

use serde_json::{Value, json};

use super::error::ApiError;
use super::fields::{Field, Object};
use super::structured::Structure;
use crate::grammar::Source;
use crate::tools::{CallReader, Tool, ToolStyle};

const MAX_TOOLS: usize = 512;
const MAX_NAME_BYTES: usize = 128;

#[derive(Default)]
pub struct ToolOptions {
    /// As given, for the prompt. Empty with `tool_choice: "none"`.
    pub listed: Vec<Value>,
    /// Those that the reply may call.
    callable: Vec<Tool>,
    must_call: bool,
    is_parallel: bool,
}

fn function<'a>(holder: &Field<'a>) -> Result<Object<'a>, ApiError> {
    let holder = holder.object()?;
    holder.refuse_unless("type", |kind| *kind == "function")?;
    holder.require("function")?.object()
}

fn tool(field: &Field) -> Result<Tool, ApiError> {
    let function = function(field)?;
    let name = function.require("name")?;
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.:/".contains(&byte);
    if !(1..=MAX_NAME_BYTES).contains(&name.string()?.len()) || !name.string()?.bytes().all(is_plain) {
        return Err(name.must_be(format!("1 to {MAX_NAME_BYTES} letters, digits and characters of _-.:/")));
    }
    let parameters = function.read("parameters", Field::object)?.map(|schema| schema.fields.clone());
    Ok(Tool { name: name.string()?.to_owned(), parameters: parameters.into() })
}

impl ToolOptions {
    pub fn parse(body: &Object) -> Result<Self, ApiError> {
        let (is_parallel, choice) = (body.flag("parallel_tool_calls", true)?, body.get("tool_choice"));
        if choice.as_ref().is_some_and(|choice| *choice.value == "none") {
            return Ok(Self::default());
        }
        body.refuse(&["functions"])?;
        let mut options = Self { is_parallel, ..Self::default() };
        for field in
            body.get("tools").as_ref().map(|tools| tools.items(0..=MAX_TOOLS)).transpose()?.into_iter().flatten()
        {
            let tool = tool(&field)?;
            if options.callable.iter().any(|other| other.name == tool.name) {
                return Err(ApiError::invalid(
                    field.path(),
                    format!("has the name of an earlier tool, `{}`", tool.name),
                ));
            }
            options.callable.push(tool);
            options.listed.push(field.value.clone());
        }
        let Some(choice) = choice.filter(|choice| *choice.value != "auto") else { return Ok(options) };
        if choice.value.is_object() {
            let name = function(&choice)?.require("name")?;
            options.callable.retain(|tool| *name.value == tool.name);
            options.is_parallel = false;
            if options.callable.is_empty() {
                return Err(name.must_be("the name of one of `tools`"));
            }
        } else if *choice.value != "required" {
            return Err(choice.must_be("none, auto, required, or an object that names a function"));
        } else if options.callable.is_empty() {
            return Err(ApiError::invalid("tool_choice", "of \"required\" needs `tools`"));
        }
        Ok(Self { must_call: true, ..options })
    }

    pub fn reader(&self, style: &ToolStyle) -> Option<CallReader> {
        (!self.callable.is_empty()).then(|| CallReader::new(style, &self.callable, self.is_parallel))
    }

    /// The grammar of the reply, given that of its answer.
    pub fn structure(&self, style: &ToolStyle, answer: Option<Structure>) -> Result<Option<Structure>, ApiError> {
        let (field, answer) = match answer {
            _ if self.must_call => ("tools".to_owned(), None),
            Some(Structure { field, source: Source::Json(json) }) if !self.callable.is_empty() => (field, Some(json)),
            Some(Structure { field, .. }) if !self.callable.is_empty() => {
                return Err(ApiError::invalid(&field, "can't be used beside `tools`; a JSON schema can"));
            }
            other => return Ok(other),
        };
        if let Some(tool) = self.callable.iter().find(|tool| !tool.takes_object()) {
            let problem = format!("can't be enforced: the `parameters` of `{}` must be of the type object", tool.name);
            return Err(ApiError::invalid("tools", problem).with_code("invalid_grammar"));
        }
        Ok(Some(Structure { field, source: style.grammar(&self.callable, self.is_parallel, answer) }))
    }
}

/// A call of an earlier message as templates expect it, with its arguments parsed.
pub fn earlier_call(field: &Field) -> Result<Value, ApiError> {
    let (id, function) = (field.object()?.read("id", Field::string)?, function(field)?);
    let arguments = match function.get("arguments").map(|arguments| arguments.value) {
        None => json!({}),
        Some(Value::String(text)) if text.trim().is_empty() => json!({}),
        // A client may hand back what another model garbled.
        Some(Value::String(text)) => serde_json::from_str(text).unwrap_or_else(|_| text.as_str().into()),
        Some(parsed) => parsed.clone(),
    };
    let function = json!({"name": function.require("name")?.string()?, "arguments": arguments});
    Ok(json!({"id": id.unwrap_or_default(), "type": "function", "function": function}))
}
