//! Hermes, Qwen2.5, Qwen3, SmolLM3 and any model without a format of its own write
//! `<tool_call>{"name": …, "arguments": …}</tool_call>`.

use serde_json::Value;

use super::dialect::Dialect;
use crate::chat::jinja::python_style_json;
use crate::chat::tool_calls::call::Tool;
use crate::chat::tool_calls::cursor::{Cursor, Step};
use crate::chat::tool_calls::rules::Rules;
use crate::grammar::RuleId;

const OPEN: &str = "<tool_call>";
const CLOSE: &str = "</tool_call>";

pub(in crate::chat::tool_calls) const DIALECT: Dialect =
    Dialect { write: Some(write), ..Dialect::new(&[OPEN], &[OPEN, CLOSE], read, calls) };

fn read(cursor: &mut Cursor) -> Step {
    cursor.take(OPEN)?;
    if cursor.peek()? == '[' { cursor.json_calls() } else { cursor.json_call().map(drop) }?;
    // Models sometimes write extra closing braces.
    while !cursor.is_at_end() && cursor.takes("}")? {}
    cursor.close(CLOSE)
}

fn calls(rules: &Rules, tools: &[Tool]) -> Result<RuleId, String> {
    let rest = [rules.text("\n"), rules.object(tools, "arguments")?, rules.text("\n"), rules.text(CLOSE)];
    Ok(rules.repeated_after(OPEN, rest, "\n"))
}

fn write(functions: &[&Value]) -> String {
    Vec::from_iter(functions.iter().map(|function| format!("{OPEN}\n{}\n{CLOSE}", python_style_json(function))))
        .join("\n")
}
