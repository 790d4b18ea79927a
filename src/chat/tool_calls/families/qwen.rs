//! Qwen3.5 and Qwen3-Coder write `<tool_call>`, `<function=NAME>`, and each `<parameter=KEY>` with its value, on
//! separate lines. Strings have no quotes, so only the tool's schema distinguishes a string from a number.

use super::dialect::Dialect;
use crate::chat::tool_calls::call::{KnownTool, Tool};
use crate::chat::tool_calls::cursor::{Cursor, Step, Stuck};
use crate::chat::tool_calls::parameters;
use crate::chat::tool_calls::rules::Rules;
use crate::grammar::RuleId;

const OPEN: &str = "<tool_call>";
const CLOSE: &str = "</tool_call>";
const FUNCTION: &str = "<function=";
const FUNCTION_END: &str = "</function>";
const PARAMETER: &str = "<parameter=";
const VALUE_END: &str = "</parameter>";
/// Matches a text with a tag in a place where it could end a value.
const HAS_TAG_LINE: &str =
    r"(?s)(?:(?:.*\n)?(?:</parameter>|<parameter=|</function>)|.*</parameter>\s*\n\s*(?:<parameter=|</function>)).*";

pub(super) const DIALECT: Dialect = Dialect::new(&[FUNCTION, PARAMETER, OPEN], &[OPEN, CLOSE], read, calls);

/// Qwen3-Coder often leaves out the opening `<tool_call>`.
fn read(cursor: &mut Cursor) -> Step {
    let is_tagged = cursor.takes(OPEN)?;
    cursor.is_unchecked |= !is_tagged;
    cursor.take(FUNCTION)?;
    let tool = cursor.name()?;
    cursor.take(">")?;
    if cursor.peek()? == '{' {
        cursor.json_arguments()?;
        cursor.take(FUNCTION_END)?;
    } else {
        cursor.write("{");
        let mut keys = Vec::new();
        while cursor.takes(PARAMETER)? {
            let key = cursor.until(">")?;
            cursor.write(if keys.is_empty() { "" } else { ", " });
            cursor.write_key(key);
            keys.push(key);
            value(cursor, tool, &keys)?;
        }
        cursor.take(FUNCTION_END)?;
        cursor.write("}");
    }
    cursor.finish_call()?;
    match cursor.close(CLOSE) {
        Err(Stuck::Malformed) if !is_tagged => Ok(()),
        closed => closed,
    }
}

/// Reads the value of the last of `keys`.
fn value(cursor: &mut Cursor, tool: Option<&KnownTool>, keys: &[&str]) -> Step {
    let whole = cursor.rest;
    let has_own_lines = whole.starts_with('\n');
    let mut end = whole.len();
    let mut after = None;
    for (offset, _) in whole.match_indices('<') {
        let is_line_start = offset == 0 || whole[..offset].ends_with('\n');
        let mut ahead = cursor.at(&whole[offset..]);
        match value_end(&mut ahead, is_line_start, has_own_lines, tool, keys) {
            Err(Stuck::Malformed) => continue,
            found => after = found.ok(),
        }
        end = offset;
        break;
    }
    // The template puts one line break on each side of a value.
    let start = usize::from(has_own_lines);
    let text = &whole[start..end];
    cursor.rest = &whole[start..];
    let types = tool.zip(keys.last()).and_then(|(tool, key)| tool.types(key));
    cursor.write_unquoted(text.strip_suffix('\n').unwrap_or(text), after, types.unwrap_or(&Default::default()));
    after.map(drop).ok_or(Stuck::Unfinished)
}

/// Returns the text after the value if the tag at the cursor ends it, and fails as malformed if the tag is part of the
/// value. A value can have any text, so a tag counts only where the rest of the call goes on from it.
fn value_end<'a>(
    cursor: &mut Cursor<'a>,
    is_line_start: bool,
    has_own_lines: bool,
    tool: Option<&KnownTool>,
    keys: &[&str],
) -> Step<&'a str> {
    let from_tag = cursor.rest;
    if cursor.takes(VALUE_END)? {
        let after = cursor.rest;
        cursor.peek()?;
        let ends_line = after[..after.len() - cursor.rest.len()].contains('\n');
        let goes_on = cursor.takes(PARAMETER)? || cursor.takes(FUNCTION_END)?;
        return if goes_on && (is_line_start || ends_line || !has_own_lines) {
            Ok(after)
        } else {
            Err(Stuck::Malformed)
        };
    }
    if !is_line_start {
        return Err(Stuck::Malformed);
    }
    // The model has left out the closing tag if another parameter begins here, or the call ends.
    if cursor.takes(PARAMETER)? {
        let (key, _) = cursor.rest.split_at(cursor.rest.find(['>', '\n']).ok_or(Stuck::Unfinished)?);
        let is_declared = tool.is_none_or(|tool| !tool.has_parameters() || tool.types(key).is_some());
        let is_next = is_declared && !keys.contains(&key) && cursor.rest[key.len()..].starts_with('>');
        return if is_next { Ok(from_tag) } else { Err(Stuck::Malformed) };
    }
    cursor.take(FUNCTION_END)?;
    cursor.close(CLOSE).map(|()| from_tag)
}

fn calls(rules: &Rules, tools: &[Tool]) -> Result<RuleId, String> {
    let call = rules.any_tool(tools, |tool| {
        let members = parameters::members(rules, &parameters::of(tool, rules, ">")?, "", |parameter| {
            let value = parameter.unquoted(rules, HAS_TAG_LINE, &format!("\n{VALUE_END}"));
            rules.sequence([parameter.key(rules, &format!("\n{PARAMETER}"), ">\n"), value])
        });
        Ok([rules.text(&format!("\n{FUNCTION}{}>", tool.name)), members, rules.text(&format!("\n{FUNCTION_END}\n"))])
    })?;
    Ok(rules.repeated_after(OPEN, [call, rules.text(CLOSE)], "\n"))
}
