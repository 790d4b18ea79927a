//! MiniCPM5 writes `<function name="NAME"><param name="KEY">value</param></function>`. Strings have no quotes, and one
//! with markup or several lines is in a CDATA section.

use super::dialect::Dialect;
use crate::chat::tool_calls::call::Tool;
use crate::chat::tool_calls::cursor::{Cursor, Step, Stuck};
use crate::chat::tool_calls::parameters;
use crate::chat::tool_calls::rules::{Rules, containing};
use crate::chat::tool_calls::values::before;
use crate::grammar::RuleId;

const OPEN: &str = "<function";
const CLOSE: &str = "</function>";
const PARAMETER: &str = "<param";
const VALUE_END: &str = "</param>";
const SECTION: &str = "<![CDATA[";
const SECTION_END: &str = "]]>";

pub(super) const DIALECT: Dialect =
    Dialect::new(&["<function name=", "<param name="], &[OPEN, CLOSE, PARAMETER, VALUE_END], read, calls);

fn read(cursor: &mut Cursor) -> Step {
    cursor.take(OPEN)?;
    cursor.take("name=\"")?;
    let tool = cursor.name()?;
    cursor.take("\">")?;
    cursor.write("{");
    while cursor.takes(PARAMETER)? {
        cursor.take("name=\"")?;
        let key = cursor.until("\">")?;
        cursor.write(if cursor.arguments.len() > 1 { ", " } else { "" });
        cursor.write_key(key);
        if SECTION.starts_with(cursor.rest) {
            return Err(Stuck::Unfinished);
        }
        let section = cursor.rest.strip_prefix(SECTION);
        let end = if section.is_some() { &[SECTION_END, VALUE_END].concat() } else { VALUE_END };
        cursor.rest = section.unwrap_or(cursor.rest);
        let (text, is_whole) = before(cursor.rest, end);
        let after = is_whole.then(|| &cursor.rest[text.len() + end.len()..]);
        cursor.write_unquoted(text, after, tool.and_then(|tool| tool.types(key)).unwrap_or(&Default::default()));
        after.ok_or(Stuck::Unfinished)?;
    }
    cursor.close(CLOSE)?;
    cursor.write("}");
    cursor.finish_call()
}

fn calls(rules: &Rules, tools: &[Tool]) -> Result<RuleId, String> {
    let call = rules.any_tool(tools, |tool| {
        let members = parameters::members(rules, &parameters::of(tool, rules, "\"")?, "", |parameter| {
            let plain = parameter.unquoted(rules, &containing(&["<"]), VALUE_END);
            let section = parameter.types.allows_strings().then(|| {
                let text = parameter.unquoted(rules, &containing(&[SECTION_END]), SECTION_END);
                rules.sequence([rules.text(SECTION), text, rules.text(VALUE_END)])
            });
            let name = parameter.key(rules, " name=\"", "\">");
            rules.sequence([rules.text(PARAMETER), name, rules.any_of([plain].into_iter().chain(section))])
        });
        Ok([rules.text(&format!(" name=\"{}\">", tool.name)), members])
    })?;
    Ok(rules.repeated_after(OPEN, [call, rules.text(CLOSE)], "\n"))
}
