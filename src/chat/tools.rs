//! A conversation's tools: which of them the prompt lists, and which of them the reply may or must call.

use serde_json::Value;

use super::tool_calls::{Answer, CallReader, Tool, ToolStyle};
use crate::grammar::Source;

pub struct ToolDefinition {
    pub name: String,
    /// The JSON schema of the arguments, or null.
    pub parameters: Value,
    /// If true, the arguments are constrained to the schema under any [`ToolChoice`].
    pub is_strict: bool,
    /// The tool as templates expect it: `{"type": "function", "function": {...}}`, with its description.
    pub for_template: Value,
}

pub enum ToolChoice {
    None,
    Auto,
    Required,
    Named(String),
}

#[derive(Debug)]
pub enum ToolsError {
    /// The tool with this index has the name of an earlier one.
    RepeatedName {
        index: usize,
        name: String,
    },
    UnknownChoice,
    RequiredWithoutTools,
    /// The answer has a grammar other than a JSON schema.
    GrammarBesideTools,
    Unenforceable(String),
    /// The model's template has a format of calls that we can't read.
    UnreadableFormat,
}

#[derive(Default)]
pub struct Tools {
    listed: Vec<Value>,
    callable: Vec<Tool>,
    must_call: bool,
    is_parallel: bool,
}

impl Tools {
    pub fn new(definitions: Vec<ToolDefinition>, choice: ToolChoice, is_parallel: bool) -> Result<Self, ToolsError> {
        let mut tools = Self { is_parallel, ..Self::default() };
        for (index, ToolDefinition { name, parameters, is_strict, for_template }) in definitions.into_iter().enumerate()
        {
            if tools.callable.iter().any(|other| other.name == name) {
                return Err(ToolsError::RepeatedName { index, name });
            }
            let mut tool = Tool { name, parameters, is_enforced: false };
            tool.is_enforced = is_strict && tool.takes_object();
            tools.callable.push(tool);
            tools.listed.push(for_template);
        }
        match choice {
            ToolChoice::None => Ok(Self::default()),
            ToolChoice::Auto => Ok(tools),
            ToolChoice::Required if tools.callable.is_empty() => Err(ToolsError::RequiredWithoutTools),
            ToolChoice::Required => Ok(Self { must_call: true, ..tools }),
            ToolChoice::Named(name) => {
                tools.callable.retain(|tool| tool.name == name);
                if tools.callable.is_empty() {
                    return Err(ToolsError::UnknownChoice);
                }
                Ok(Self { must_call: true, is_parallel: false, ..tools })
            }
        }
    }

    /// Returns the tools that the prompt lists, in the template's form.
    pub fn listed(&self) -> &[Value] {
        &self.listed
    }

    pub fn must_call(&self) -> bool {
        self.must_call
    }

    /// Returns the reader of the reply's calls, or `None` if it may make none. Call [`Self::grammar`] first.
    pub fn reader(&self, style: Option<&ToolStyle>) -> Option<CallReader> {
        style
            .filter(|_| !self.callable.is_empty())
            .map(|style| CallReader::new(style, &self.callable, self.is_parallel))
    }

    /// Returns the grammar for the whole reply, including tool calls. `answer` is the grammar that the request gave for
    /// the reply's text. This also marks the tools whose schemas the grammar enforces.
    pub fn grammar(&mut self, style: Option<&ToolStyle>, answer: Option<Source>) -> Result<Option<Source>, ToolsError> {
        if self.callable.is_empty() {
            return Ok(answer);
        }
        let style = style.ok_or(ToolsError::UnreadableFormat)?;
        let answer = match answer {
            _ if self.must_call => Answer::None,
            Some(Source::Json(json)) => Answer::Json(json),
            Some(_) => return Err(ToolsError::GrammarBesideTools),
            None if self.callable.iter().any(|tool| tool.is_enforced) => Answer::Text,
            None => return Ok(None),
        };
        for tool in &mut self.callable {
            tool.is_enforced |= !matches!(answer, Answer::Text);
            if tool.is_enforced && !tool.takes_object() {
                let cause = format!("the `parameters` of `{}` must be of the type object", tool.name);
                return Err(ToolsError::Unenforceable(cause));
            }
        }
        style.grammar(&self.callable, self.is_parallel, answer).map(Some).map_err(ToolsError::Unenforceable)
    }
}
