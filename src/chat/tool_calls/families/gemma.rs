//! Gemma 4 writes `<|tool_call>call:NAME{key:value,…}<tool_call|>`. Keys have no quotes, and a string is raw text
//! between two `<|"|>` markers.

use super::dialect::Dialect;
use crate::chat::tool_calls::call::Tool;
use crate::chat::tool_calls::cursor::{Cursor, Step, Stuck};
use crate::chat::tool_calls::parameters;
use crate::chat::tool_calls::rules::{Rules, containing};
use crate::chat::tool_calls::values::Notation;
use crate::grammar::RuleId;

const OPEN: &str = "<|tool_call>";
const CLOSE: &str = "<tool_call|>";
const QUOTE: &str = "<|\"|>";

pub(super) const DIALECT: Dialect = Dialect::new(&[OPEN, CLOSE], &[OPEN, CLOSE, QUOTE], read, calls);

/// JSON strings are accepted too, because the grammar constrains nested values as JSON.
fn read(cursor: &mut Cursor) -> Step {
    cursor.take(OPEN)?;
    cursor.take("call:")?;
    cursor.name()?;
    if cursor.peek()? != '{' {
        return Err(Stuck::Malformed);
    }
    cursor.value(Notation::Marked(QUOTE), 0)?;
    cursor.finish_call()?;
    cursor.close(CLOSE)
}

fn calls(rules: &Rules, tools: &[Tool]) -> Result<RuleId, String> {
    let call = rules.any_tool(tools, |tool| {
        let mut parameters = parameters::of(tool, rules, "<{}:,\"'")?;
        // The template sorts the parameters, so the model writes them in that order too.
        parameters.sort_by_key(|parameter| parameter.name.map(str::to_lowercase));
        let members = parameters::members(rules, &parameters, ",", |parameter| {
            let value = parameter.marked(rules, QUOTE, &containing(&[QUOTE]));
            rules.sequence([parameter.key(rules, "", ":"), value])
        });
        Ok([rules.text(&format!("call:{}{{", tool.name)), members, rules.text("}")])
    })?;
    Ok(rules.repeated_after(OPEN, [call, rules.text(CLOSE)], ""))
}
