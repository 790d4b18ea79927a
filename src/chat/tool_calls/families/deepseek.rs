//! DeepSeek's models and their distillations put each call between markers. R1 and V3 write `function`, a separator, the
//! name, and the arguments in a code fence. V3.1 writes the name, the separator and the arguments.

use serde_json::Value;

use super::dialect::Dialect;
use crate::chat::jinja::python_style_json;
use crate::chat::tool_calls::call::Tool;
use crate::chat::tool_calls::cursor::{Cursor, Step, Stuck};
use crate::chat::tool_calls::rules::Rules;
use crate::grammar::RuleId;

const OPEN: &str = "<｜tool▁calls▁begin｜>";
const CLOSE: &str = "<｜tool▁calls▁end｜>";
const CALL_OPEN: &str = "<｜tool▁call▁begin｜>";
const CALL_CLOSE: &str = "<｜tool▁call▁end｜>";
const SEPARATOR: &str = "<｜tool▁sep｜>";
const MARKERS: [&str; 5] = [OPEN, CLOSE, CALL_OPEN, CALL_CLOSE, SEPARATOR];

pub(super) const FENCED: Dialect = Dialect {
    write: Some(|functions| write(functions, true)),
    ..Dialect::new(&[OPEN, "```json"], &MARKERS, |cursor| read(cursor, true), |rules, tools| calls(rules, tools, true))
};
pub(super) const PLAIN: Dialect = Dialect {
    write: Some(|functions| write(functions, false)),
    ..Dialect::new(&[OPEN], &MARKERS, |cursor| read(cursor, false), |rules, tools| calls(rules, tools, false))
};

fn read(cursor: &mut Cursor, is_fenced: bool) -> Step {
    cursor.take(OPEN)?;
    loop {
        cursor.take(CALL_OPEN)?;
        if is_fenced {
            cursor.take("function")?;
            cursor.take(SEPARATOR)?;
            cursor.name()?;
            cursor.take("```json")?;
            cursor.json_arguments()?;
            cursor.take("```")?;
        } else {
            cursor.name()?;
            cursor.take(SEPARATOR)?;
            cursor.json_arguments()?;
        }
        cursor.finish_call()?;
        cursor.close(CALL_CLOSE)?;
        match cursor.close(CLOSE) {
            Err(Stuck::Malformed) => {}
            closed => return closed,
        }
    }
}

fn calls(rules: &Rules, tools: &[Tool], is_fenced: bool) -> Result<RuleId, String> {
    let body = rules.any_tool(tools, |tool| {
        if !is_fenced {
            return Ok(vec![rules.text(&tool.name), rules.text(SEPARATOR), rules.arguments(tool)]);
        }
        let name = rules.text(&format!("{}\n```json\n", tool.name));
        Ok(vec![rules.text("function"), rules.text(SEPARATOR), name, rules.arguments(tool), rules.text("\n```")])
    })?;
    let call = rules.sequence([rules.text(CALL_OPEN), body, rules.text(CALL_CLOSE)]);
    Ok(rules.sequence([rules.opener(OPEN), rules.repeated(call, if is_fenced { "\n" } else { "" }), rules.text(CLOSE)]))
}

fn write(functions: &[&Value], is_fenced: bool) -> String {
    let written = |function: &&Value| {
        let name = function["name"].as_str().unwrap_or_default();
        let arguments = python_style_json(&function["arguments"]);
        if is_fenced {
            format!("{CALL_OPEN}function{SEPARATOR}{name}\n```json\n{arguments}\n```{CALL_CLOSE}")
        } else {
            format!("{CALL_OPEN}{name}{SEPARATOR}{arguments}{CALL_CLOSE}")
        }
    };
    let calls = Vec::from_iter(functions.iter().map(written)).join(if is_fenced { "\n" } else { "" });
    format!("{OPEN}{calls}{CLOSE}")
}
