//! The description of one model family's tool call format.

use serde_json::Value;

use crate::chat::tool_calls::call::Tool;
use crate::chat::tool_calls::cursor::{Cursor, Step};
use crate::chat::tool_calls::rules::Rules;
use crate::grammar::RuleId;

/// Reads the calls that a text begins with.
type Read = fn(&mut Cursor) -> Step;
/// Returns the rule for a reply that consists of tool calls.
type Calls = fn(&Rules, &[Tool]) -> Result<RuleId, String>;
/// Writes calls, each of which is an object with a name and arguments.
type Write = fn(&[&Value]) -> String;

pub(in crate::chat::tool_calls) struct Dialect {
    /// A model may use this format if its chat template contains all of these strings.
    pub signs: &'static [&'static str],
    /// The format's markers, each of which may be a single token in the model's vocabulary.
    pub markers: &'static [&'static str],
    /// The texts with which a call can begin after other text.
    pub openers: &'static [&'static str],
    /// For a format without openers, this returns a regex for the replies that may be read as a call of these tools.
    pub unmarked_call: Option<fn(&[Tool]) -> String>,
    pub read: Read,
    pub calls: Calls,
    /// This is needed for a template that leaves out the tools or the earlier calls.
    pub write: Option<Write>,
    /// Whether the tool's name is in a message header, as in Harmony. Header tokens are not part of the reply's text.
    pub has_headers: bool,
    /// The markers that begin an ordinary answer, in a grammar that allows both answers and calls.
    pub answer_header: &'static [&'static str],
}

impl Dialect {
    /// Describes a format whose calls begin with its first marker.
    pub const fn new(
        signs: &'static [&'static str],
        markers: &'static [&'static str],
        read: Read,
        calls: Calls,
    ) -> Self {
        let openers = if markers.is_empty() { markers } else { markers.split_at(1).0 };
        Self {
            signs,
            markers,
            openers,
            unmarked_call: None,
            read,
            calls,
            write: None,
            has_headers: false,
            answer_header: &[],
        }
    }
}
