//! In the Harmony format of gpt-oss, a call is a message whose body is the arguments. Its header has
//! `to=functions.NAME`, after the role or after the channel. The model makes one call per turn.

use super::dialect::Dialect;
use crate::chat::tool_calls::call::Tool;
use crate::chat::tool_calls::cursor::{Cursor, Step, Stuck};
use crate::chat::tool_calls::rules::Rules;
use crate::grammar::RuleId;

const CHANNEL: &str = "<|channel|>";
const MESSAGE: &str = "<|message|>";
const CONSTRAIN: &str = "<|constrain|>";
const RECIPIENT: &str = "to=";
const NAMESPACE: &str = "functions.";

pub(super) const DIALECT: Dialect = Dialect {
    openers: &[],
    has_headers: true,
    answer_header: &["final", MESSAGE],
    ..Dialect::new(&[CHANNEL, MESSAGE, "<|call|>"], &[CHANNEL, MESSAGE, CONSTRAIN], read, calls)
};

fn read(cursor: &mut Cursor) -> Step {
    cursor.takes("<|start|>assistant")?;
    let names_recipient_first = cursor.takes(RECIPIENT)?;
    if !names_recipient_first {
        cursor.take(CHANNEL)?;
    }
    let header = cursor.until(MESSAGE)?;
    // A header is only a few words. Anything else would be lost with it.
    if header.contains(['{', '\n']) {
        return Err(Stuck::Malformed);
    }
    let named = if names_recipient_first { header } else { header.split_once(RECIPIENT).ok_or(Stuck::Malformed)?.1 };
    let name = named.split([' ', '<']).next().unwrap_or_default();
    cursor.set_name(name.strip_prefix(NAMESPACE).unwrap_or(name))?;
    cursor.json_arguments()?;
    cursor.finish_call()?;
    match cursor.close("<|call|>") {
        Err(Stuck::Unfinished) => Err(Stuck::Unfinished),
        _ => Ok(()),
    }
}

/// The grammar applies from the token after `<|channel|>`, so it begins with the channel's name.
fn calls(rules: &Rules, tools: &[Tool]) -> Result<RuleId, String> {
    rules.any_tool(tools, |tool| {
        let header = rules.text(&format!("commentary {RECIPIENT}{NAMESPACE}{} ", tool.name));
        Ok([header, rules.text(CONSTRAIN), rules.text("json"), rules.text(MESSAGE), rules.arguments(tool)])
    })
}
