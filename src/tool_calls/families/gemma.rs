//! Gemma 4 writes `<|tool_call>call:NAME{key:value,…}<tool_call|>`. Keys are bare, and a string is raw text between two
//! marks.

use serde_json::Value;

use super::dialect::Dialect;
use crate::grammar::literal;
use crate::tool_calls::call::{KnownTools, Tool, ToolCall};
use crate::tool_calls::cursor::{Cursor, MAX_DEPTH, Stuck};
use crate::tool_calls::parameters::{self, ValueKind};
use crate::tool_calls::rules::Rules;

const OPEN: &str = "<|tool_call>";
const CLOSE: &str = "<tool_call|>";
const QUOTE: &str = "<|\"|>";

pub(super) const DIALECT: Dialect = Dialect::new(&[OPEN, CLOSE], &[OPEN, CLOSE, QUOTE], read, calls);

fn read(cursor: &mut Cursor, tools: &KnownTools, is_last: bool) -> Result<Vec<ToolCall>, Stuck> {
    cursor.take(OPEN)?;
    cursor.take("call:")?;
    let (name, arguments) = (cursor.until("{")?, members(cursor, 0)?);
    cursor.close(CLOSE, is_last)?;
    Ok(vec![tools.call_with(name, arguments).ok_or(Stuck::Malformed)?])
}

/// JSON's strings are read too, since that is how a nested value is enforced.
fn string(cursor: &mut Cursor) -> Result<Option<String>, Stuck> {
    if cursor.takes(QUOTE)? {
        return Ok(Some(cursor.until(QUOTE)?.to_owned()));
    }
    let is_json = cursor.0.trim_ascii_start().starts_with('"');
    Ok(if is_json { cursor.json()?.0.as_str().map(str::to_owned) } else { None })
}

fn members(cursor: &mut Cursor, depth: usize) -> Result<Vec<(String, Value)>, Stuck> {
    cursor.list("}", |cursor| {
        let key = string(cursor)?.map_or_else(|| cursor.name(&[':']).map(str::to_owned), Ok)?;
        cursor.take(":")?;
        Ok((key, value(cursor, depth + 1)?))
    })
}

fn value(cursor: &mut Cursor, depth: usize) -> Result<Value, Stuck> {
    if depth > MAX_DEPTH {
        Err(Stuck::Malformed)
    } else if let Some(text) = string(cursor)? {
        Ok(text.into())
    } else if cursor.takes("{")? {
        Ok(Value::Object(members(cursor, depth)?.into_iter().collect()))
    } else if cursor.takes("[")? {
        cursor.list("]", |cursor| value(cursor, depth + 1)).map(Value::Array)
    } else {
        cursor.scalar()
    }
}

fn calls(rules: &mut Rules, tools: &[Tool]) -> Result<String, String> {
    let call = rules.any_of(tools, |rules, tool| {
        let mut parameters = parameters::of(tool)?;
        // The template sorts them, so the model does too.
        parameters.sort_by_key(|parameter| parameter.name.to_lowercase());
        let members = rules.members(&parameters, ",", |rules, parameter| {
            let quote = rules.marker(QUOTE);
            let value = match parameter.kind {
                ValueKind::Text => format!("{quote} {}", rules.text_until(QUOTE)),
                ValueKind::Choice => format!("{quote} {} {quote}", Rules::choice(parameter)),
                ValueKind::Limited | ValueKind::Json => rules.value(tool, parameter),
            };
            format!("{} {value}", literal(&format!("{}:", parameter.name)))
        });
        Ok(format!("{} {members} \"}}\"", literal(&format!("call:{}{{", tool.name))))
    })?;
    Ok(rules.repeated(&format!("{} {call} {}", rules.marker(OPEN), rules.marker(CLOSE)), ""))
}
