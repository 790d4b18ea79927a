//! Reads the parts of a tool definition that all formats share, and turns tool errors into API errors.

use schemars::json_schema;
use serde_json::{Map, Value, json};

use crate::api::error::ApiError;
use crate::api::reading::{Field, FromField, Result, inline_schema};
use crate::chat::{ToolChoice, ToolDefinition, Tools, ToolsError};

const MAX_NAME_BYTES: usize = 128;
const NAME_PUNCTUATION: &str = "_-.:/";
/// A tool is copied for the prompt, for the tool call parser, and for the grammar, which rewrites its schema.
pub const TOOL_COPIES: usize = 6;

pub struct FunctionName<'a>(pub &'a str);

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

/// Builds a tool's definition. `tool` is the whole tool as the client sent it. `for_template` is called only after the
/// memory for the tool's copies has been charged.
pub fn tool_definition(
    tool: &Field,
    name: FunctionName,
    parameters: Option<&Map<String, Value>>,
    is_strict: bool,
    for_template: impl FnOnce() -> Value,
) -> Result<ToolDefinition> {
    tool.hold_copies(tool.value, TOOL_COPIES)?;
    let parameters = parameters.cloned().into();
    Ok(ToolDefinition { name: name.0.to_owned(), parameters, is_strict, for_template: for_template() })
}

/// Converts a flat tool into the nested `{"type": "function", "function": ...}` form that templates expect. `keys` maps
/// each key of the tool to the name that templates use for it. The keys stay in the client's order, because templates
/// print whole tools as JSON.
pub fn tool_for_template(tool: &Field, keys: &[(&str, &str)]) -> Value {
    let mut function = Map::new();
    for (key, value) in tool.value.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        if let Some((_, name)) = keys.iter().find(|(own, _)| own == key) {
            function.insert((*name).to_owned(), value.clone());
        }
    }
    json!({"type": "function", "function": function})
}

/// Checks a request's `tools` against its `tool_choice`. `name_field` is the field in which this format names the
/// chosen tool.
pub fn check_tools(
    definitions: Vec<ToolDefinition>,
    choice: ToolChoice,
    is_parallel: bool,
    name_field: &str,
) -> Result<Tools> {
    Tools::new(definitions, choice, is_parallel).map_err(|error| refusal(error, name_field))
}

pub fn repeated_name(tool_path: &str, name: &str) -> ApiError {
    ApiError::invalid(tool_path, format!("has the name of an earlier tool, `{name}`"))
}

/// Converts a tool error into an API error. `other_field` is the field that conflicts with the tools, if one does: the
/// chosen tool's name or the grammar.
pub(super) fn refusal(error: ToolsError, other_field: &str) -> ApiError {
    match error {
        ToolsError::RepeatedName { index, name } => repeated_name(&format!("tools[{index}]"), &name),
        ToolsError::UnknownChoice => ApiError::invalid(other_field, "must be the name of one of `tools`"),
        ToolsError::RequiredWithoutTools => ApiError::invalid("tool_choice", "demands a call, which needs `tools`"),
        ToolsError::GrammarBesideTools => {
            ApiError::invalid(other_field, "can't be used beside `tools`; a JSON schema can")
        }
        ToolsError::UnreadableFormat => ApiError::invalid(
            "tools",
            "can't be used: the server can't read the calls that this model's chat template asks for",
        )
        .with_code("unsupported_parameter"),
        ToolsError::Unenforceable(cause) => {
            ApiError::invalid("tools", format!("can't be enforced: {cause}")).with_code("invalid_grammar")
        }
    }
}
