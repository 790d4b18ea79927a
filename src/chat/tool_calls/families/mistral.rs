//! Later Mistral models write `[TOOL_CALLS]NAME[ARGS]{…}`. Some put `[CALL_ID]` and an id after the name.

use serde_json::Value;

use super::dialect::Dialect;
use crate::chat::jinja::python_style_json;
use crate::chat::tool_calls::call::Tool;
use crate::chat::tool_calls::cursor::{Cursor, Step};
use crate::chat::tool_calls::rules::Rules;
use crate::grammar::{FrameRule, RuleId};

const OPEN: &str = "[TOOL_CALLS]";
const CALL_ID: &str = "[CALL_ID]";
const ARGS: &str = "[ARGS]";

pub(super) const WITHOUT_IDS: Dialect = Dialect {
    write: Some(write),
    ..Dialect::new(&[OPEN, ARGS], &[OPEN, CALL_ID, ARGS], read, |rules, tools| calls(rules, tools, false))
};
pub(super) const WITH_IDS: Dialect =
    Dialect { signs: &[OPEN, CALL_ID, ARGS], calls: |rules, tools| calls(rules, tools, true), ..WITHOUT_IDS };

fn read(cursor: &mut Cursor) -> Step {
    cursor.take(OPEN)?;
    cursor.name()?;
    if cursor.takes(CALL_ID)? {
        cursor.word()?;
    }
    cursor.take(ARGS)?;
    cursor.json_arguments()?;
    cursor.finish_call()
}

fn calls(rules: &Rules, tools: &[Tool], has_id: bool) -> Result<RuleId, String> {
    let id = has_id.then(|| [rules.text(CALL_ID), rules.add(FrameRule::Regex("[a-zA-Z0-9]{9}".to_owned()))]);
    let id = rules.sequence(id.into_iter().flatten());
    let call =
        rules.any_tool(tools, |tool| Ok([rules.text(&tool.name), id, rules.text(ARGS), rules.arguments(tool)]))?;
    Ok(rules.repeated_after(OPEN, [call], ""))
}

fn write(functions: &[&Value]) -> String {
    let written = |function: &&Value| {
        [OPEN, function["name"].as_str().unwrap_or_default(), ARGS, &python_style_json(&function["arguments"])].concat()
    };
    functions.iter().map(written).collect()
}
