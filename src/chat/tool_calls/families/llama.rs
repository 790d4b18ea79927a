//! Llama 3 writes `{"name": …, "parameters": …}` as its whole reply.

use serde_json::{Value, json};

use super::dialect::Dialect;
use crate::chat::jinja::python_style_json;
use crate::chat::tool_calls::call::Tool;
use crate::chat::tool_calls::cursor::{Cursor, Place, Step, Stuck};
use crate::chat::tool_calls::rules::Rules;
use crate::grammar::{FrameRule, RuleId};

const PYTHON_TAG: &str = "<|python_tag|>";

pub(super) const DIALECT: Dialect = Dialect {
    openers: &[],
    unmarked_call: Some(call_regex),
    write: Some(write),
    ..Dialect::new(&["ipython", "tool_calls"], &[PYTHON_TAG], read, calls)
};

fn read(cursor: &mut Cursor) -> Step {
    match cursor.place {
        Place::Start => cursor.takes(PYTHON_TAG)?,
        Place::AfterCall => cursor.takes(";")?,
        Place::AfterContent => return Err(Stuck::Malformed),
    };
    // An ordinary JSON answer may consist of a name too.
    if cursor.json_call()? || cursor.has_called_known_tool() { Ok(()) } else { Err(Stuck::Malformed) }
}

fn calls(rules: &Rules, tools: &[Tool]) -> Result<RuleId, String> {
    let Some(spacing) = &rules.answer_spacing else { return rules.object(tools, "parameters") };
    rules.any_tool(tools, |tool| {
        let tokens =
            ["{", "\"name\"", ":", &json!(tool.name).to_string(), ",", "\"parameters\"", ":"].map(str::to_owned);
        let start = rules.add(FrameRule::JsonTokens(tokens.into(), spacing.clone()));
        Ok([start, rules.optional(rules.text(" ")), rules.arguments(tool), rules.text("}")])
    })
}

fn call_regex(tools: &[Tool]) -> String {
    let names = Vec::from_iter(tools.iter().map(|tool| regex_syntax::escape(&tool.name))).join("|");
    format!(r#"\s*(?:<\|python_tag\|>\s*)?\{{(?s:.*)name["']?\s*:\s*["']?(?:{names})["'\s,}}](?s:.*)"#)
}

fn write(functions: &[&Value]) -> String {
    let written =
        |function: &&Value| python_style_json(&json!({"name": function["name"], "parameters": function["arguments"]}));
    Vec::from_iter(functions.iter().map(written)).join("; ")
}
