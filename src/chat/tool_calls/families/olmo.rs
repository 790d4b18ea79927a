//! OLMo 3 writes `<function_calls>NAME(key=value, …)</function_calls>`, with one call on each line. Its template writes
//! the values as JSON, but the model also writes Python literals.

use super::dialect::Dialect;
use crate::chat::tool_calls::call::Tool;
use crate::chat::tool_calls::cursor::{Cursor, Step, Stuck};
use crate::chat::tool_calls::parameters;
use crate::chat::tool_calls::rules::Rules;
use crate::chat::tool_calls::values::Notation;
use crate::grammar::literal;

const OPEN: &str = "<function_calls>";
const CLOSE: &str = "</function_calls>";

pub(super) const DIALECT: Dialect = Dialect::new(&[OPEN, "environment", "tool_calls"], &[OPEN, CLOSE], read, calls);

fn read(cursor: &mut Cursor) -> Step {
    cursor.take(OPEN)?;
    loop {
        let name = cursor.until("(")?.trim_ascii();
        cursor.name(name)?;
        cursor.write("{");
        cursor.items([")", "}"], Notation::Python, |cursor| {
            let key = cursor.until("=")?.trim_ascii();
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

fn calls(rules: &mut Rules, tools: &[Tool]) -> Result<String, String> {
    let call = rules.any_of(tools, |rules, tool| {
        let members = rules.members(&parameters::of(tool)?, ", ", |rules, parameter| {
            format!("{} {}", literal(&format!("{}=", parameter.name)), rules.value(tool, parameter))
        });
        Ok(format!("{} {members} \")\"", literal(&format!("{}(", tool.name))))
    })?;
    Ok(format!("{} {} {}", rules.marker(OPEN), rules.repeated(&call, &literal("\n")), rules.marker(CLOSE)))
}
