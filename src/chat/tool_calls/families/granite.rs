//! Granite 3 writes `<|tool_call|>[{"name": …, "arguments": …}, …]`.

use serde_json::Value;

use super::dialect::Dialect;
use crate::chat::jinja::python_style_json;
use crate::chat::tool_calls::call::Tool;
use crate::chat::tool_calls::cursor::{Cursor, Step};
use crate::chat::tool_calls::rules::Rules;

const OPEN: &str = "<|tool_call|>";
/// The smaller models often begin with this plain text.
const PLAIN_OPEN: &str = "<tool_call>";

pub(super) const DIALECT: Dialect = Dialect {
    write: Some(write),
    other_opener: Some(PLAIN_OPEN),
    ..Dialect::new(&[OPEN, "<|start_of_role|>"], &[OPEN], read, calls)
};

fn read(cursor: &mut Cursor) -> Step {
    if !cursor.takes(OPEN)? {
        cursor.take(PLAIN_OPEN)?;
    }
    cursor.json_calls().map(drop)
}

fn calls(rules: &mut Rules, tools: &[Tool]) -> Result<String, String> {
    Ok(format!("{} {}", rules.marker(OPEN), rules.objects(tools)?))
}

fn write(calls: &[Value]) -> String {
    [OPEN, &python_style_json(&calls.iter().map(|call| call["function"].clone()).collect())].concat()
}
