//! These families write a marker, and then a JSON list of `{"name": …, "arguments": …}`.

use serde_json::Value;

use super::dialect::Dialect;
use crate::chat::jinja::python_style_json;
use crate::chat::tool_calls::call::Tool;
use crate::chat::tool_calls::cursor::{Cursor, Step};
use crate::chat::tool_calls::rules::Rules;
use crate::grammar::RuleId;

const GRANITE_OPEN: &str = "<|tool_call|>";
/// The smaller Granite models often begin with this plain text.
const GRANITE_PLAIN_OPEN: &str = "<tool_call>";

pub(super) const GRANITE: Dialect = Dialect {
    openers: &[GRANITE_OPEN, GRANITE_PLAIN_OPEN],
    write: Some(|functions| write([GRANITE_OPEN, ""], functions)),
    ..Dialect::new(
        &[GRANITE_OPEN, "<|start_of_role|>"],
        &[GRANITE_OPEN],
        |cursor| {
            let is_plain = cursor.at(cursor.rest).takes(GRANITE_PLAIN_OPEN)?;
            read([if is_plain { GRANITE_PLAIN_OPEN } else { GRANITE_OPEN }, ""], cursor)
        },
        |rules, tools| calls([GRANITE_OPEN, ""], rules, tools),
    )
};

/// Describes the format whose list follows the first marker, and comes before the second if there is one.
macro_rules! list_after {
    ($open:literal $(, $close:literal)?) => {{
        const MARKERS: [&str; 2] = [$open, concat!("" $(, $close)?)];
        Dialect {
            write: Some(|functions| write(MARKERS, functions)),
            ..Dialect::new(&[$open], &[$open $(, $close)?], |cursor| read(MARKERS, cursor), |rules, tools| calls(MARKERS, rules, tools))
        }
    }};
}

pub(super) const MISTRAL: Dialect = list_after!("[TOOL_CALLS]");
pub(super) const NEMOTRON: Dialect = list_after!("<TOOLCALL>", "</TOOLCALL>");
pub(super) const APRIEL: Dialect = list_after!("<tool_calls>", "</tool_calls>");

fn read([open, close]: [&str; 2], cursor: &mut Cursor) -> Step {
    cursor.take(open)?;
    cursor.json_calls()?;
    if close.is_empty() { Ok(()) } else { cursor.close(close) }
}

fn calls([open, close]: [&str; 2], rules: &Rules, tools: &[Tool]) -> Result<RuleId, String> {
    let objects = rules.repeated(rules.object(tools, "arguments")?, ", ");
    Ok(rules.sequence([rules.opener(open), rules.text("["), objects, rules.text("]"), rules.text(close)]))
}

fn write([open, close]: [&str; 2], functions: &[&Value]) -> String {
    [open, &python_style_json(&functions.iter().copied().cloned().collect()), close].concat()
}
