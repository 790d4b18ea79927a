//! OLMo 3 writes `<function_calls>NAME(key=value, …)</function_calls>`, with a line for each call. Its template writes the
//! values as JSON, and the model also as Python.

use serde_json::Value;

use super::dialect::Dialect;
use crate::grammar::literal;
use crate::tool_calls::call::{KnownTools, Tool, ToolCall};
use crate::tool_calls::cursor::{Cursor, MAX_DEPTH, Stuck};
use crate::tool_calls::parameters;
use crate::tool_calls::rules::Rules;

const OPEN: &str = "<function_calls>";
const CLOSE: &str = "</function_calls>";

pub(super) const DIALECT: Dialect = Dialect::new(&[OPEN, "environment", "tool_calls"], &[OPEN, CLOSE], read, calls);

fn read(cursor: &mut Cursor, tools: &KnownTools, is_last: bool) -> Result<Vec<ToolCall>, Stuck> {
    cursor.take(OPEN)?;
    let mut calls = Vec::new();
    loop {
        let name = cursor.until("(")?.trim_ascii();
        let arguments =
            cursor.list(")", |cursor| Ok((cursor.until("=")?.trim_ascii().to_owned(), value(cursor, 0)?)))?;
        calls.push(tools.call_with(name, arguments).ok_or(Stuck::Malformed)?);
        match cursor.close(CLOSE, is_last) {
            Err(Stuck::Malformed) => {}
            closed => return closed.map(|()| calls),
        }
    }
}

fn value(cursor: &mut Cursor, depth: usize) -> Result<Value, Stuck> {
    if depth > MAX_DEPTH {
        Err(Stuck::Malformed)
    } else if cursor.takes("'")? {
        single_quoted(cursor)
    } else if cursor.takes("[")? {
        cursor.list("]", |cursor| value(cursor, depth + 1)).map(Value::Array)
    } else if cursor.takes("{")? {
        let members = cursor.list("}", |cursor| {
            let key = value(cursor, depth + 1)?.as_str().ok_or(Stuck::Malformed)?.to_owned();
            cursor.take(":")?;
            Ok((key, value(cursor, depth + 1)?))
        });
        Ok(Value::Object(members?.into_iter().collect()))
    } else if cursor.0.trim_ascii_start().starts_with('"') {
        Ok(cursor.json()?.0)
    } else {
        cursor.scalar()
    }
}

/// Reads the rest of a Python string by respelling it as JSON.
fn single_quoted(cursor: &mut Cursor) -> Result<Value, Stuck> {
    let (mut letters, mut json) = (cursor.0.chars(), String::from('"'));
    loop {
        match letters.next().ok_or(Stuck::Unfinished)? {
            '\'' => break,
            '"' => json.push_str("\\\""),
            '\\' => match letters.next().ok_or(Stuck::Unfinished)? {
                '\'' => json.push('\''),
                escaped => json.extend(['\\', escaped]),
            },
            letter => json.push(letter),
        }
    }
    cursor.0 = letters.as_str();
    serde_json::from_str(&(json + "\"")).map_err(|_| Stuck::Malformed)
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
