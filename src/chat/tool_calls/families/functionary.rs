//! Functionary 3.1 writes `<function=NAME>{…}</function>`. Functionary 3.2 begins each part of a reply with `>>>` and a
//! line that names its recipient, which is a tool or `all`. The prompt has the first `>>>`.

use super::dialect::Dialect;
use crate::chat::tool_calls::call::Tool;
use crate::chat::tool_calls::cursor::{Cursor, Place, Step, Stuck};
use crate::chat::tool_calls::rules::Rules;
use crate::grammar::RuleId;

const OPEN: &str = "<function=";
const CLOSE: &str = "</function>";
const NEXT_PART: &str = ">>>";
const TO_USER: &str = "all\n";

pub(super) const TAGGED: Dialect = Dialect::new(&[OPEN, CLOSE], &[OPEN, CLOSE], read_tagged, tagged_calls);
pub(super) const ADDRESSED: Dialect = Dialect {
    openers: &[],
    answer_header: &[TO_USER],
    ..Dialect::new(&[">>>all", "recipient"], &[NEXT_PART], read_addressed, addressed_calls)
};

fn read_tagged(cursor: &mut Cursor) -> Step {
    cursor.take(OPEN)?;
    cursor.name()?;
    cursor.take(">")?;
    cursor.json_arguments()?;
    cursor.finish_call()?;
    cursor.close(CLOSE)
}

fn tagged_calls(rules: &Rules, tools: &[Tool]) -> Result<RuleId, String> {
    let call = rules.any_tool(tools, |tool| Ok([rules.text(&format!("{}>", tool.name)), rules.arguments(tool)]))?;
    Ok(rules.repeated_after(OPEN, [call, rules.text(CLOSE)], ""))
}

fn read_addressed(cursor: &mut Cursor) -> Step {
    cursor.is_unchecked |= cursor.place == Place::AfterContent;
    if cursor.place != Place::Start {
        cursor.take(NEXT_PART)?;
    } else if cursor.takes(TO_USER)? {
        return Ok(());
    }
    // An example of Python's prompt has a space after the `>>>`.
    if cursor.rest.starts_with(' ') {
        return Err(Stuck::Malformed);
    }
    cursor.name()?;
    if cursor.peek()? != '{' {
        return Err(Stuck::Malformed);
    }
    cursor.json_arguments()?;
    cursor.finish_call()
}

fn addressed_calls(rules: &Rules, tools: &[Tool]) -> Result<RuleId, String> {
    let call = rules.any_tool(tools, |tool| Ok([rules.text(&format!("{}\n", tool.name)), rules.arguments(tool)]))?;
    Ok(rules.repeated(call, NEXT_PART))
}
