//! The streaming tool call parser. A call is what stands in the model's own format, and any other text is content.

use super::call::{KnownTool, Tool, ToolCall};
use super::cursor::{Cursor, Place, Step, Stuck, TextEnd};
use super::families::Dialect;
use super::style::ToolStyle;

/// A stream holds a call back until it is complete or its arguments reach this length. From then on the text counts as
/// a call even if it turns out to be malformed, because part of it has been sent. A whole reply follows the same rule.
const COMMITTED_BYTES: usize = 40;
/// A call in the middle of text begins with one of these.
const OPENING_LETTERS: [char; 3] = ['<', '[', '>'];

/// The next span of a reply's text, and the calls that it contains.
pub struct Stretch {
    pub bytes: usize,
    /// The list is empty for content, and for the white space after the last call.
    pub calls: Vec<ToolCall>,
    /// The reader's place at the end of this stretch.
    pub place: Place,
}

pub enum Reading {
    Done(Stretch),
    /// More text is needed to decide. The list has the partial calls that are already long enough to stream.
    Waiting(Vec<ToolCall>),
}

fn done(bytes: usize, calls: Vec<ToolCall>, place: Place) -> Reading {
    Reading::Done(Stretch { bytes, calls, place })
}

/// Reads text that is only white space so far. It belongs to the call before it if nothing follows.
fn blank(rest: &str, place: Place, end: TextEnd) -> Option<Reading> {
    if !rest.trim_ascii_start().is_empty() {
        return None;
    }
    if rest.is_empty() || end == TextEnd::Open {
        return Some(Reading::Waiting(Vec::new()));
    }
    Some(done(rest.len(), Vec::new(), if place == Place::AfterCall { place } else { Place::AfterContent }))
}

/// Reads content, up to the white space before the next character that could open a call.
fn content(rest: &str) -> Reading {
    let first = rest.ceil_char_boundary(rest.len() - rest.trim_ascii_start().len() + 1);
    let next = rest[first..].find(OPENING_LETTERS).map_or(rest.len(), |next| first + next);
    done(rest[..next].trim_ascii_end().len().max(first), Vec::new(), Place::AfterContent)
}

#[derive(Clone)]
pub struct CallReader {
    dialect: &'static Dialect,
    marker_ids: Vec<u32>,
    tools: Vec<KnownTool>,
    pub most_calls: usize,
}

impl CallReader {
    pub fn new(style: &ToolStyle, tools: &[Tool], is_parallel: bool) -> Self {
        let most_calls = if is_parallel { usize::MAX } else { 1 };
        let tools = tools.iter().map(KnownTool::new).collect();
        Self { dialect: style.dialect, marker_ids: style.marker_ids(), tools, most_calls }
    }

    /// Returns true if each call is a separate message whose header names the tool, as in Harmony.
    pub fn has_headers(&self) -> bool {
        self.dialect.has_headers
    }

    /// Returns true if this token may be part of a call even though it is left out of the reply's text.
    pub fn is_marker(&self, id: u32) -> bool {
        self.marker_ids.contains(&id) || self.has_headers()
    }

    /// Reads the span of an answer with which `rest` begins.
    pub fn read(&self, rest: &str, place: Place, end: TextEnd) -> Reading {
        if let Some(reading) = blank(rest, place, end) {
            return reading;
        }
        // Otherwise a call could begin wherever a chunk of a stream happens to.
        if place == Place::AfterContent && !rest.trim_ascii_start().starts_with(OPENING_LETTERS) {
            return content(rest);
        }
        let mut cursor = Cursor::new(rest, end, &self.tools);
        cursor.place = place;
        let outcome = (self.dialect.read)(&mut cursor);
        let is_cut_off = matches!(outcome, Err(Stuck::Unfinished)) && end != TextEnd::Open;
        let unclaimed = cursor.unclaimed();
        let is_cut_in_arguments = is_cut_off && cursor.is_in_arguments();
        let read_bytes = rest.len() - cursor.rest.len();
        let mut calls = cursor.into_calls();
        let is_committed = calls.iter().map(|call| call.arguments.len()).sum::<usize>() >= COMMITTED_BYTES;
        match outcome {
            Ok(()) => done(read_bytes, calls, Place::AfterCall),
            Err(Stuck::Unfinished) if !is_cut_off => Reading::Waiting(if is_committed { calls } else { Vec::new() }),
            Err(_) if !is_committed => content(rest),
            // No text of a broken call is lost. What is left of it is in its arguments, or else follows as content.
            Err(_) if is_cut_in_arguments => {
                calls.last_mut().expect("a committed call is in the list").arguments.push_str(unclaimed);
                done(rest.len(), calls, Place::AfterCall)
            }
            Err(_) => done(rest.len() - unclaimed.len(), calls, Place::AfterCall),
        }
    }

    /// Does what [`Self::read`] does, for reasoning. A model may call a tool from within its reasoning and never write
    /// an answer. Such calls count only if they have markers and are at the very end of the reasoning.
    pub fn read_reasoning(&self, rest: &str, place: Place, end: TextEnd) -> Reading {
        if let Some(reading) = blank(rest, place, end) {
            return reading;
        }
        if end == TextEnd::Cut || self.dialect.openers.is_empty() {
            return content(rest);
        }
        let mut cursor = Cursor::new(rest, end, &self.tools);
        cursor.is_unchecked = true;
        match self.read_to_end(&mut cursor) {
            Ok(()) => done(rest.len(), cursor.into_calls(), Place::AfterCall),
            Err(Stuck::Unfinished) if end == TextEnd::Open => Reading::Waiting(Vec::new()),
            Err(_) => content(rest),
        }
    }

    fn read_to_end(&self, cursor: &mut Cursor) -> Step {
        while !cursor.is_at_end() {
            (self.dialect.read)(cursor)?;
        }
        Ok(())
    }
}
