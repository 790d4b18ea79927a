//! OLMo 3 writes `<function_calls>NAME(key=value, …)</function_calls>`, with one call on each line. Its template writes
//! the values as JSON, but the model also writes Python literals.

use super::dialect::Dialect;
use crate::chat::tool_calls::call::Tool;
use crate::chat::tool_calls::cursor::{Cursor, Step, Stuck};
use crate::chat::tool_calls::parameters;
use crate::chat::tool_calls::rules::Rules;
use crate::chat::tool_calls::values::Notation;
use crate::grammar::RuleId;

const OPEN: &str = "<function_calls>";
const CLOSE: &str = "</function_calls>";
const NOT_IN_KEY: &str = "<=,()\"'";

pub(super) const DIALECT: Dialect = Dialect::new(&[OPEN, "environment", "tool_calls"], &[OPEN, CLOSE], read, calls);

fn read(cursor: &mut Cursor) -> Step {
    cursor.take(OPEN)?;
    loop {
        cursor.name()?;
        cursor.take("(")?;
        cursor.write("{");
        cursor.items([")", "}"], Notation::Python, |cursor| {
            cursor.peek()?;
            let length =
                cursor.rest.find(|letter| letter == '\n' || NOT_IN_KEY.contains(letter)).ok_or(Stuck::Unfinished)?;
            let (key, rest) = cursor.rest.split_at(length);
            let key = key.trim_ascii_end();
            cursor.rest = rest;
            cursor.take("=")?;
            cursor.write_key(key);
            cursor.value(Notation::Python, 0)
        })?;
        cursor.finish_call()?;
        match cursor.close(CLOSE) {
            Err(Stuck::Malformed) => {}
            closed => return closed,
        }
    }
}

fn calls(rules: &Rules, tools: &[Tool]) -> Result<RuleId, String> {
    let call = rules.any_tool(tools, |tool| {
        let members = parameters::members(rules, &parameters::of(tool, rules, NOT_IN_KEY)?, ", ", |parameter| {
            rules.sequence([parameter.key(rules, "", "="), parameter.json(rules)])
        });
        Ok([rules.text(&format!("{}(", tool.name)), members, rules.text(")")])
    })?;
    Ok(rules.sequence([rules.opener(OPEN), rules.repeated(call, "\n"), rules.text(CLOSE)]))
}
