//! What a call format's file declares.

use serde_json::Value;

use crate::chat::tool_calls::call::Tool;
use crate::chat::tool_calls::cursor::{Cursor, Step};
use crate::chat::tool_calls::rules::Rules;

/// Reads the calls that a text begins with.
type Read = fn(&mut Cursor) -> Step;
/// Returns the Lark expression of a reply that is calls.
type Calls = fn(&mut Rules, &[Tool]) -> Result<String, String>;

pub(in crate::chat::tool_calls) struct Dialect {
    /// A chat template that has all of these uses the format.
    pub signs: &'static [&'static str],
    /// The texts that may be single tokens.
    pub markers: &'static [&'static str],
    /// A call may also begin with this text, in place of the first marker.
    pub other_opener: Option<&'static str>,
    pub read: Read,
    pub calls: Calls,
    /// Writes earlier calls into a message, for a template that doesn't.
    pub write: Option<fn(&[Value]) -> String>,
    /// A call's name is in the header of its message, which is in no text.
    pub has_headers: bool,
    /// In a grammar that also allows calls, an answer begins with these.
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
