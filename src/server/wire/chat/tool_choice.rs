//! `tools`, `tool_choice` and `parallel_tool_calls`: which functions a reply may call, or must.

use schemars::{JsonSchema, json_schema};
use serde_json::{Map, Value};

use crate::grammar::Source;
use crate::server::wire::error::ApiError;
use crate::server::wire::options::Structure;
use crate::server::wire::reading::{Field, FromField, Lazy, List, Result, inline_schema, keywords, request_type};
use crate::tool_calls::{Answer, CallReader, Tool, ToolStyle};

const MAX_NAME_BYTES: usize = 128;
const NAME_PUNCTUATION: &str = "_-.:/";

request_type! {
    pub struct ToolFields<'a> {
        tools: Option<Lazy<'a, List<Lazy<'a, DeclaredTool<'a>>, 0, 512>>>,
        /// Says whether the reply may or must call a tool. `required` and a named tool are enforced by a grammar.
        tool_choice: Option<ToolChoice<'a>>,
        parallel_tool_calls: Option<bool>,
        #[schemars(skip)]
        functions: Option<Field<'a>>,
    }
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
    /// Further fields, such as `description`, go to the template.
    struct Function<'a> {
        name: Lazy<'a, FunctionName<'a>>,
        /// The JSON schema of the function's arguments.
        parameters: Option<Lazy<'a, &'a Map<String, Value>>>,
        /// If true, the arguments are held to `parameters` under any `tool_choice`.
        #[schemars(with = "Option<bool>")]
        strict: Option<Field<'a>>,
    }
    refuses ["input_schema"] with "Use `parameters`."
}

struct FunctionName<'a>(&'a str);

impl<'a> FromField<'a> for FunctionName<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        let name: &str = field.clone().read()?;
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || NAME_PUNCTUATION.contains(letter);
        if (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(is_plain) {
            return Ok(Self(name));
        }
        Err(field.must_be(format!("1 to {MAX_NAME_BYTES} letters, digits and characters of {NAME_PUNCTUATION}")))
    }
}

inline_schema!(impl [] FunctionName<'_>, |_| {
    let punctuation = NAME_PUNCTUATION.replace('-', r"\-");
    json_schema!({"type": "string", "pattern": format!("^[A-Za-z0-9{punctuation}]{{1,{MAX_NAME_BYTES}}}$")})
});

keywords! {
    enum ToolMode { None = "none", Auto = "auto", Required = "required" }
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

#[derive(Default)]
pub struct ToolOptions {
    /// The prompt lists these tools as they were given. With `tool_choice: "none"` it lists none.
    pub listed: Vec<Value>,
    /// The tools that the reply may call.
    callable: Vec<Tool>,
    must_call: bool,
    is_parallel: bool,
}

impl ToolFields<'_> {
    pub fn list_field(&self) -> Option<&Field<'_>> {
        self.tools.as_ref().map(|tools| &tools.field)
    }

    pub fn options(&self) -> Result<ToolOptions> {
        if matches!(self.tool_choice, Some(ToolChoice::Mode(ToolMode::None))) {
            return Ok(ToolOptions::default());
        }
        self.functions.iter().try_for_each(Field::refuse)?;
        let mut options =
            ToolOptions { is_parallel: self.parallel_tool_calls != Some(false), ..ToolOptions::default() };
        for lazy in Lazy::get_optional(&self.tools)?.into_iter().flat_map(|tools| tools.0) {
            let Function { name, parameters, strict } = lazy.get()?.function;
            let (FunctionName(name), parameters) = (name.get()?, Lazy::get_optional(&parameters)?);
            if options.callable.iter().any(|other| other.name == name) {
                return Err(lazy.field.invalid(format!("has the name of an earlier tool, `{name}`")));
            }
            // A tool is copied for the prompt, for reading its calls, and for their grammar, which rewrites it.
            lazy.field.hold_copies(lazy.field.value, 6)?;
            let tool = Tool { name: name.to_owned(), parameters: parameters.cloned().into(), is_enforced: false };
            options.callable.push(Tool {
                is_enforced: strict.is_some_and(|strict| *strict.value == true) && tool.takes_object(),
                ..tool
            });
            options.listed.push(lazy.field.value.clone());
        }
        match &self.tool_choice {
            Some(ToolChoice::Named(tool)) => {
                let name = &tool.function.name.field;
                options.callable.retain(|tool| *name.value == tool.name);
                if options.callable.is_empty() {
                    return Err(name.must_be("the name of one of `tools`"));
                }
                Ok(ToolOptions { must_call: true, is_parallel: false, ..options })
            }
            Some(ToolChoice::Mode(ToolMode::Required)) if options.callable.is_empty() => {
                Err(ApiError::invalid("tool_choice", "of \"required\" needs `tools`"))
            }
            Some(ToolChoice::Mode(ToolMode::Required)) => Ok(ToolOptions { must_call: true, ..options }),
            _ => Ok(options),
        }
    }
}

impl ToolOptions {
    pub fn reader(&self, style: &ToolStyle, streams: bool) -> Option<CallReader> {
        (!self.callable.is_empty()).then(|| CallReader::new(style, &self.callable, self.is_parallel, streams))
    }

    /// Returns the grammar of the whole reply, tool calls included, given the grammar that was asked for its `answer`.
    pub fn structure(&mut self, style: &ToolStyle, answer: Option<Structure>) -> Result<Option<Structure>> {
        let (field, answer) = match answer {
            _ if self.must_call => ("tools".to_owned(), Answer::None),
            Some(Structure { field, source: Source::Json(json) }) if !self.callable.is_empty() => {
                (field, Answer::Json(json))
            }
            Some(Structure { field, .. }) if !self.callable.is_empty() => {
                return Err(ApiError::invalid(&field, "can't be used beside `tools`; a JSON schema can"));
            }
            None if self.callable.iter().any(|tool| tool.is_enforced) => ("tools".to_owned(), Answer::Text),
            other => return Ok(other),
        };
        self.callable.iter_mut().for_each(|tool| tool.is_enforced |= !matches!(answer, Answer::Text));
        let refusal =
            |cause| ApiError::invalid("tools", format!("can't be enforced: {cause}")).with_code("invalid_grammar");
        if let Some(tool) = self.callable.iter().find(|tool| tool.is_enforced && !tool.takes_object()) {
            return Err(refusal(format!("the `parameters` of `{}` must be of the type object", tool.name)));
        }
        Ok(Some(Structure { field, source: style.grammar(&self.callable, self.is_parallel, answer).map_err(refusal)? }))
    }
}
