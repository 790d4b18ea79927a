//! Qwen3.5 and Qwen3-Coder write `<tool_call>`, `<function=NAME>`, and each `<parameter=KEY>` with its value, on lines of
//! their own. A string has no quotes, so only the tool's schema tells it from a number.

use serde_json::Value;

use super::dialect::Dialect;
use crate::grammar::literal;
use crate::tool_calls::call::{KnownTools, Tool, ToolCall};
use crate::tool_calls::cursor::{Cursor, Stuck, scalar};
use crate::tool_calls::parameters::{self, ValueKind};
use crate::tool_calls::rules::Rules;

const OPEN: &str = "<tool_call>";
const CLOSE: &str = "</tool_call>";
const FUNCTION: &str = "<function=";
const PARAMETER: &str = "<parameter=";
const VALUE_END: &str = "</parameter>";

pub(super) const DIALECT: Dialect = Dialect::new(&[FUNCTION, PARAMETER, OPEN], &[OPEN, CLOSE], read, calls);

fn read(cursor: &mut Cursor, tools: &KnownTools, is_last: bool) -> Result<Vec<ToolCall>, Stuck> {
    cursor.take(OPEN)?;
    cursor.take(FUNCTION)?;
    let (name, mut arguments) = (cursor.until(">")?, Vec::new());
    while cursor.takes(PARAMETER)? {
        let (key, text) = (cursor.until(">")?, cursor.until(VALUE_END)?);
        let text = text.strip_prefix('\n').unwrap_or(text);
        arguments.push((key.to_owned(), value(tools.kind(name, key), text.strip_suffix('\n').unwrap_or(text))));
    }
    cursor.take("</function>")?;
    cursor.close(CLOSE, is_last)?;
    Ok(vec![tools.call_with(name, arguments).ok_or(Stuck::Malformed)?])
}

fn value(kind: Option<ValueKind>, text: &str) -> Value {
    let typed = match kind {
        Some(ValueKind::Text | ValueKind::Choice) => None,
        Some(ValueKind::Limited) => scalar(text).filter(|value| value.is_string() || value.is_null()),
        Some(ValueKind::Json) | None => scalar(text.trim_ascii()),
    };
    typed.unwrap_or_else(|| text.into())
}

fn calls(rules: &mut Rules, tools: &[Tool]) -> Result<String, String> {
    let call = rules.any_of(tools, |rules, tool| {
        let members = rules.members(&parameters::of(tool)?, "", |rules, parameter| {
            let end = literal(&format!("\n{VALUE_END}"));
            let value = match parameter.kind {
                ValueKind::Text => rules.text_until(VALUE_END),
                ValueKind::Choice => format!("{} {end}", Rules::choice(parameter)),
                ValueKind::Limited | ValueKind::Json => format!("{} {end}", rules.value(tool, parameter)),
            };
            format!("{} {value}", literal(&format!("\n{PARAMETER}{}>\n", parameter.name)))
        });
        Ok(format!("{} {members} {}", literal(&format!("\n{FUNCTION}{}>", tool.name)), literal("\n</function>\n")))
    })?;
    Ok(rules.repeated(&format!("{} {call} {}", rules.marker(OPEN), rules.marker(CLOSE)), &literal("\n")))
}
