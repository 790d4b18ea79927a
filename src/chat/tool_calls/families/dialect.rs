//! The description of one model family's tool call format.

use serde_json::Value;

use crate::chat::tool_calls::call::Tool;
use crate::chat::tool_calls::cursor::{Cursor, Step};
use crate::chat::tool_calls::rules::Rules;

/// Reads the calls that a text begins with.
type Read = fn(&mut Cursor) -> Step;
/// Returns the Lark expression for a reply that consists of tool calls.
type Calls = fn(&mut Rules, &[Tool]) -> Result<String, String>;

pub(in crate::chat::tool_calls) struct Dialect {
    /// A model uses this format if its chat template contains all of these strings.
    pub signs: &'static [&'static str],
    /// The format's markers, each of which may be a single token in the model's vocabulary.
    pub markers: &'static [&'static str],
    /// A call may also begin with this text, in place of the first marker.
    pub other_opener: Option<&'static str>,
    pub read: Read,
    pub calls: Calls,
    /// Writes earlier calls into a message, for a template that doesn't.
    pub write: Option<fn(&[Value]) -> String>,
    /// Whether the tool's name is in a message header, as in Harmony. Header tokens are not part of the reply's text.
    pub has_headers: bool,
    /// The markers that begin an ordinary answer, in a grammar that allows both answers and calls.
    pub answer_header: &'static [&'static str],
}

impl Dialect {
    pub const fn new(
        signs: &'static [&'static str],
        markers: &'static [&'static str],
        read: Read,
        calls: Calls,
    ) -> Self {
        Self { signs, markers, read, calls, write: None, other_opener: None, has_headers: false, answer_header: &[] }
    }
}
