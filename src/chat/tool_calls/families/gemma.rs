//! Gemma 4 writes `<|tool_call>call:NAME{key:value,…}<tool_call|>`. Keys have no quotes, and a string is raw text
//! between two `<|"|>` markers.

use super::dialect::Dialect;
use crate::chat::tool_calls::call::Tool;
use crate::chat::tool_calls::cursor::{Cursor, Step};
use crate::chat::tool_calls::parameters::{self, ValueKind};
use crate::chat::tool_calls::rules::Rules;
use crate::chat::tool_calls::values::Notation;
use crate::grammar::literal;

const OPEN: &str = "<|tool_call>";
const CLOSE: &str = "<tool_call|>";
const QUOTE: &str = "<|\"|>";

pub(super) const DIALECT: Dialect = Dialect::new(&[OPEN, CLOSE], &[OPEN, CLOSE, QUOTE], read, calls);

/// JSON strings are accepted too, because the grammar constrains nested values as JSON.
fn read(cursor: &mut Cursor) -> Step {
    cursor.take(OPEN)?;
    cursor.take("call:")?;
    let name = cursor.clone().until("{")?;
    cursor.name(name)?;
    cursor.take(name)?;
    cursor.value(Notation::Marked(QUOTE), 0)?;
    cursor.finish_call()?;
    cursor.close(CLOSE)
}

fn calls(rules: &mut Rules, tools: &[Tool]) -> Result<String, String> {
    let call = rules.any_of(tools, |rules, tool| {
        let mut parameters = parameters::of(tool)?;
        // The template sorts the parameters, so the model writes them in that order too.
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
