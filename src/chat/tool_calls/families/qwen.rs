//! Qwen3.5 and Qwen3-Coder write `<tool_call>`, `<function=NAME>`, and each `<parameter=KEY>` with its value, on
//! separate lines. Strings have no quotes, so only the tool's schema distinguishes a string from a number.

use serde_json::Value;

use super::dialect::Dialect;
use crate::chat::jinja::python_style_json;
use crate::chat::tool_calls::call::Tool;
use crate::chat::tool_calls::cursor::{Cursor, Step};
use crate::chat::tool_calls::parameters::{self, ValueKind};
use crate::chat::tool_calls::rules::Rules;
use crate::chat::tool_calls::values::scalar;
use crate::grammar::literal;

const OPEN: &str = "<tool_call>";
const CLOSE: &str = "</tool_call>";
const FUNCTION: &str = "<function=";
const PARAMETER: &str = "<parameter=";
const VALUE_END: &str = "</parameter>";

pub(super) const DIALECT: Dialect = Dialect::new(&[FUNCTION, PARAMETER, OPEN], &[OPEN, CLOSE], read, calls);

/// Models sometimes omit the outer `<tool_call>` tags. Llama uses the same `<function=NAME>` tags with a JSON object
/// inside, so that is accepted too.
fn read(cursor: &mut Cursor) -> Step {
    let is_tagged = cursor.takes(OPEN)?;
    cursor.is_foreign |= !is_tagged;
    cursor.take(FUNCTION)?;
    let name = cursor.until(">")?;
    let tool = cursor.name(name)?;
    if cursor.peek()? == '{' {
        cursor.json_arguments()?;
    } else {
        cursor.write("{");
        while cursor.takes(PARAMETER)? {
            let key = cursor.until(">")?;
            cursor.write(if cursor.arguments.len() > 1 { ", " } else { "" });
            cursor.write_key(key);
            value(cursor, tool.kind(key))?;
        }
        cursor.write("}");
    }
    cursor.take("</function>")?;
    cursor.finish_call()?;
    if is_tagged { cursor.close(CLOSE) } else { Ok(()) }
}

fn value(cursor: &mut Cursor, kind: Option<ValueKind>) -> Step {
    let (text, is_whole) = cursor.before(VALUE_END);
    let text = text.strip_prefix('\n').unwrap_or(text);
    let text = text.strip_suffix('\n').unwrap_or(text).to_owned();
    let is_text = match kind {
        Some(ValueKind::Text | ValueKind::Choice) => true,
        Some(ValueKind::Limited) => text.trim_ascii().len() > "null".len() && !text.trim_ascii().starts_with('"'),
        Some(ValueKind::Json) | None => false,
    };
    let fits = |value: &Value| kind != Some(ValueKind::Limited) || value.is_string() || value.is_null();
    if is_text {
        cursor.write("\"");
        cursor.write_escaped(&text);
        cursor.write(if is_whole { "\"" } else { "" });
    } else if is_whole {
        cursor.write(&python_style_json(&scalar(text.trim_ascii()).filter(fits).unwrap_or_else(|| text.into())));
    }
    cursor.until(VALUE_END).map(drop)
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
